"""The public functions under each of JAX's own tools. It needs a process with two devices.

    python -m tests.unstable.under_tools [all] [FUNCTION ...]

Each function takes one chance p, and has its closed form beside it. Every pair of a function and a
tool is traced and lowered. Each function's value and gradient are then computed under one of the
tools, in rotation, or with `all` under every one.
"""

import functools
import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdp

GAMMA = 0.5
CHANCES = np.array([0.25, 0.375, 0.5, 0.75])
GO = np.array([0, 0])


def rows(p):
    """State 0 pays 1 and moves on with chance p, or may idle. State 1 pays 0 and returns."""
    one, zero = jnp.ones_like(p), jnp.zeros_like(p)
    return jnp.array([[[1 - p, p], [one, zero]], [[one, zero], [one, zero]]])


def paid(p):
    return np.array([[1, 0], [0, -1]], p.dtype)


def dense(p):
    return jaxdp.dense_mdp(rows(p), paid(p))


def sparse(p, **options):
    successors = np.broadcast_to(np.arange(2, dtype=np.int32), (2, 2, 2))
    return jaxdp.sparse_mdp(successors, rows(p), paid(p), **options)


def stepped(p, **options):
    def step(table, state, action, event):
        return table[state, action, event], event, jnp.asarray(paid(p))[state, action]

    return jaxdp.function_mdp(step, rows(p), states=2, num_actions=2, num_events=2, **options)


def staged(p):
    def decide(_, state, action):
        return 2 * state + action, jnp.asarray(paid(p))[state, action]

    def chance(_, after, event):
        return rows(p).reshape(4, 2)[after, event], event, jnp.zeros_like(p)

    return jaxdp.staged_mdp(
        decide, states=2, num_actions=2, afterstates=4, chance=chance, num_events=2
    )


def listed(p):
    state, action, successor = np.indices((2, 2, 2), np.int32).reshape(3, -1)
    rewards = paid(p)[state, action]
    return jaxdp.from_transitions(state, action, successor, rows(p).ravel(), rewards)


def ring(p):
    """300 states that pay 1, in a ring that ends after state 0 with chance p. It mixes slowly."""
    onward = np.broadcast_to(((np.arange(300) + 1) % 300)[:, None, None], (300, 1, 2))
    ends = jnp.where(np.arange(300) == 0, p, 0)[:, None]
    done = np.broadcast_to([True, False], onward.shape)
    return jaxdp.sparse_mdp(onward, jnp.stack([ends, 1 - ends], -1), 1.0, done=done)


def value(p):
    """Of state 0: v = 1 + gamma (1 - p) v + gamma^2 p v."""
    return 1 / (1 - GAMMA * (1 - p) - GAMMA**2 * p)


def solved(build, solver=jaxdp.solve):
    return lambda p: solver(build(p), GAMMA).value[0], value


def values(p):
    return value(p) * np.array([1, GAMMA], p.dtype)


def sampled(p):
    key = jax.random.key(np.int32(0))  # JAX cannot lower a 64-bit seed under a local x64.
    path = jaxdp.sample_trajectory(dense(p), GO, key, 1)
    return p * (path.reward[0] + jaxdp.sample_step(dense(p), 0, 0, key).reward)


def compared(p):
    best = jaxdp.solve(dense(p), GAMMA)
    is_best = jaxdp.optimal_actions(dense(p), best, GAMMA)[0, 0]
    return jnp.where(is_best, jaxdp.compare(dense(p), best, GAMMA, policy=[1, 0]).regret[0], 0)


def worst(p):
    uncertain = jaxdp.robust_mdp(sparse(p), 0.25)
    fixed = jaxdp.worst_case(uncertain, values(p), GAMMA)
    return jaxdp.to_dense(fixed)[0][0, 0, 1]


def interval(p):
    successors = np.broadcast_to(np.arange(2, dtype=np.int32), (2, 2, 2))
    return jaxdp.interval_mdp(successors, 7 / 8 * rows(p), 2 * rows(p), paid(p))


FUNCTIONS = {
    "solve": solved(dense),
    "value_iteration": solved(sparse, jaxdp.value_iteration),
    "gauss_seidel": solved(dense, functools.partial(jaxdp.value_iteration, update="gauss_seidel")),
    "policy_iteration": solved(listed, jaxdp.policy_iteration),
    "modified_policy_iteration": solved(stepped, jaxdp.modified_policy_iteration),
    "untabulated": solved(functools.partial(stepped, tabulate=False)),
    "staged_mdp": solved(staged),
    "with_rewards": solved(lambda p: jaxdp.with_rewards(dense(p), paid(p) + 0 * p)),
    "with_discounts": (
        lambda p: jaxdp.solve(jaxdp.with_discounts(dense(p), [0.75, 0.75]), 2 / 3).value[0],
        value,
    ),
    "gridworld": (
        lambda p: jaxdp.solve(jaxdp.envs.gridworld(1, 2, slip=p / 2), GAMMA).value[0],
        lambda p: -1 / (1 - GAMMA * p / 2),
    ),
    "gamma_one": (
        lambda p: jaxdp.solve(sparse(p, terminal=[False, True]), 1.0).value[0],
        lambda p: 1 / p,
    ),
    "slow_chain": (
        lambda p: jaxdp.policy_iteration(ring(p), 0.999).value[0],
        lambda p: (1 + (1 - p) * (0.999 - 0.999**300) / 0.001) / (1 - (1 - p) * 0.999**300),
    ),
    "soft": (lambda p: jaxdp.solve(dense(p), GAMMA, temperature=1e-2).value[0], value),
    "robust_mdp": (
        solved(lambda p: jaxdp.robust_mdp(sparse(p), 0.25))[0],
        lambda p: value(p + 1 / 8),
    ),
    "interval_mdp": (solved(interval)[0], lambda p: value(7 / 8 * p + 1 / 8)),
    "worst_case": (worst, lambda p: p + 1 / 8),
    "evaluate_policy": (lambda p: jaxdp.evaluate_policy(dense(p), GO, GAMMA).value[0], value),
    "backward_induction": (
        lambda p: jaxdp.backward_induction(lambda t: dense(p), 2).value[0, 0],
        lambda p: 2 - p,
    ),
    "average_reward": (lambda p: jaxdp.average_reward(dense(p)).gain, lambda p: 1 / (1 + p)),
    "stationary_distribution": (
        lambda p: jaxdp.stationary_distribution(dense(p), GO)[1],
        lambda p: p / (1 + p),
    ),
    "solve_constrained": (
        lambda p: jaxdp.solve_constrained(dense(p), GAMMA, [[1, 0], [0, 0]], p).value[0],
        lambda p: p,
    ),
    "occupancy": (lambda p: jaxdp.occupancy(sparse(p), GO, GAMMA)[0, 0], value),
    "occupancy_by_period": (
        lambda p: jaxdp.occupancy(sparse(p), GO, 1.0, horizon=2)[1, 1, 0],
        lambda p: p,
    ),
    "successor_representation": (
        lambda p: jaxdp.successor_representation(dense(p), GO, GAMMA)[0, 0],
        value,
    ),
    "regret": (lambda p: jaxdp.regret(dense(p), [1, 0], 1.0, horizon=2)[0], lambda p: 2 - p),
    "compare": (compared, value),
    "q_values": (lambda p: jaxdp.q_values(dense(p), values(p), GAMMA)[0, 0], value),
    "log_policy": (
        lambda p: jaxdp.log_policy(dense(p), values(p), GAMMA, 1.0)[0, 0],
        lambda p: -jnp.log1p(jnp.exp((GAMMA - 1) * value(p))),
    ),
    "sampling": (sampled, lambda p: 2 * p),
}


def mesh(kind):
    return jax.make_mesh((2,), ("lanes",), (kind,))


def with_slope(function):
    return lambda p: jnp.stack(jax.value_and_grad(function)(p), -1)


def shard_map(function, run):
    specs = {"mesh": mesh(AxisType.Auto), "in_specs": P("lanes"), "out_specs": P("lanes")}
    return run(jax.shard_map(jax.vmap(with_slope(function)), **specs), CHANCES)


def shard_map_inside(function, run):
    """The gradient is taken outside, by a parameter that the devices share."""
    specs = {"mesh": mesh(AxisType.Auto), "in_specs": (P("lanes"), P()), "out_specs": P("lanes")}
    each = jax.shard_map(lambda chances, more: jax.vmap(function)(chances + more), **specs)
    return run(lambda p: jnp.stack([each(p, 0.0), jax.jacrev(each, 1)(p, 0.0)], -1), CHANCES)


def explicit_mesh(function, run):
    chances = jax.device_put(CHANCES, NamedSharding(mesh(AxisType.Explicit), P("lanes")))
    return run(jax.vmap(with_slope(function)), chances)


def explicit_context(function, run):
    """The gradient is taken outside the batch."""

    def both(chances):
        values, back = jax.vjp(jax.vmap(function), chances)
        return jnp.stack([values, *back(jnp.ones_like(values))], -1)

    with jax.set_mesh(mesh(AxisType.Explicit)):
        return run(both, jax.device_put(CHANCES, P("lanes")))


def set_mesh(function, run):
    """A sweep compiles as soon as it is called, so it is only lowered if it is under `jit`."""

    def swept(chances):
        return jaxdp.sweep(with_slope(function), {"p": chances})

    with jax.set_mesh(mesh(AxisType.Explicit)):
        return swept(jnp.asarray(CHANCES)) if run is execute else run(swept, CHANCES)


def local_x64(function, run):
    def widely(chances):
        with jax.enable_x64(True):
            return jax.vmap(with_slope(function))(chances.astype(np.float64)).astype(np.float32)

    with jax.enable_x64(False):
        return run(widely, np.float32(CHANCES))


def strict_promotion(function, run):
    with jax.numpy_dtype_promotion("strict"):
        return run(jax.vmap(with_slope(function)), CHANCES)


def export(function, run):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), CHANCES.dtype)
    return run(jax.export.export(jax.jit(jax.vmap(with_slope(function))))(batch).call, CHANCES)


TOOLS = [
    shard_map,
    shard_map_inside,
    explicit_mesh,
    explicit_context,
    set_mesh,
    local_x64,
    strict_promotion,
    export,
]


def execute(function, chances):
    return jax.jit(function)(chances)


def lower(function, chances):
    """JAX's tools raise their errors while tracing or lowering, which is quicker than compiling."""
    jax.jit(function).lower(chances)


def main(words):
    """Prints each pair that fails, and returns how many did."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error")
    failures = 0
    for row, (name, (function, closed_form)) in enumerate(FUNCTIONS.items()):
        if FUNCTIONS.keys() & words and name not in words:
            continue
        for column, tool in enumerate(TOOLS):
            try:
                if "all" in words or column == row % len(TOOLS):
                    expected = jax.vmap(with_slope(closed_form))(CHANCES)
                    np.testing.assert_allclose(tool(function, execute), expected, rtol=1e-5)
                else:
                    tool(function, lower)
            except Exception:
                failures += 1
                print(f"{name} under {tool.__name__}:\n{traceback.format_exc()}", flush=True)
        jax.clear_caches()
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
