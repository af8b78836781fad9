"""A table of three periods under a horizon of ten."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdp
from jaxdp.unstable.overruns import find_overrun
from jaxdp.unstable.tracing import trace

SHORT, LONG, WIDE = jnp.array([1.0, 2.0, 3.0]), jnp.arange(10.0), jnp.ones((3, 4))
SEASON, STATES = jnp.array([0, 0, 1, 1, 2, 2, 3, 3, 0, 0]), jnp.arange(4)

# Each function, and the first period in which it uses a read outside its table.
OVERRUNS = {
    "plain": (lambda t: SHORT[t], 3),
    "row": (lambda t: WIDE[t][0], 3),
    "column": (lambda t: WIDE[:, t], 4),
    "the next period's": (lambda t: LONG[t + 1], 9),
    "before the start": (lambda t: SHORT[2 - t], 6),
    "every other period": (lambda t: SHORT[t // 2], 6),
    "a cycle that is too long": (lambda t: SHORT[t % 4], 3),
    "through a table": (lambda t: SHORT[SEASON[t]], 6),
    "of a traced table": (lambda t: (2 * SHORT)[t], 3),
    "by lax": (lambda t: lax.dynamic_index_in_dim(SHORT, t), 3),
    "a window": (lambda t: lax.dynamic_slice(LONG, (t,), (3,)), 8),
    "beside the states": (lambda t: WIDE[t, STATES], 3),
    "under vmap": (lambda t: jax.vmap(jax.vmap(lambda s: WIDE[t, s]))(STATES.reshape(2, 2)), 3),
    "in a loop": (lambda t: lax.map(lambda s: s * SHORT[t], LONG), 3),
    "in a call": (jax.jit(lambda t: SHORT[t]), 3),
    "a guard that is one too lax": (lambda t: jnp.where(t <= 3, SHORT[t], 0), 3),
    "in the other branch": (lambda t: lax.cond(t < 5, lambda: 0.0, lambda: SHORT[t]), 5),
    "a guard on the state": (lambda t: jnp.where(STATES > 0, SHORT[t], 0), 3),
    "as a guard": (lambda t: jnp.where(SHORT[t] > 0, 1, 0), 3),
    "times another table": (lambda t: SHORT[t] * jnp.minimum(LONG[t], LONG), 3),
}
SOUND = {
    "long enough": lambda t: LONG[t],
    "from the end": lambda t: LONG[-1 - t] + LONG[t - 1],
    "a cycle": lambda t: SHORT[t % 3],
    "held": lambda t: SHORT[jnp.minimum(t, 2)] + SHORT[jnp.clip(t, 0, 2)],
    "where": lambda t: jnp.where(t < 3, 2 * SHORT[t] + WIDE[t], 0),
    "where, by a table": lambda t: jnp.where(LONG[t] < 3, SHORT[t], 0),
    "where, by state too": lambda t: jnp.where(t + STATES < 3, SHORT[t], 0),
    "and": lambda t: jnp.where((t < 3) & (SHORT[t] > 1), 1, 0),
    "or": lambda t: (t >= 3) | (SHORT[t] > 1),
    "times 0": lambda t: SHORT[t] * (t < 3) + SHORT[t] * (1 - (LONG[t] >= 3)),
    "cond": lambda t: lax.cond(t < 3, lambda: SHORT[t], lambda: 0.0),
    "select": lambda t: jnp.select([t < 3, t < 6], [SHORT[t], SHORT[t - 3]], 0),
    "picked": lambda t: jnp.stack([SHORT[t], 0.0])[jnp.int32(t >= 3)],
    "unused": lambda t: (SHORT[t], LONG[t])[1],
    "clip": lambda t: SHORT.at[t].get(mode="clip") + WIDE.at[t, STATES].get(mode="clip"),
    "clip under vmap": lambda t: jax.vmap(lambda s: WIDE.at[t, s].get(mode="clip"))(STATES),
    "fill": lambda t: SHORT.at[t].get(mode="fill", fill_value=0),
    "take": lambda t: jnp.take(SHORT, t, mode="wrap") + jnp.take(SHORT, t, mode="clip"),
    "by state": lambda t: t * SHORT[STATES] + SHORT[jnp.int32(5)],
    "by state and period": lambda t: SHORT[STATES + t],
    "roll": lambda t: jnp.roll(SHORT, t),
    "a key": lambda t: jax.random.uniform(jax.random.fold_in(jax.random.key(0), t)),
}


def overrun_of(function):
    return find_overrun(trace(function, jax.ShapeDtypeStruct((), np.int32)), 10)


@pytest.mark.parametrize("name", OVERRUNS)
def test_the_first_period_that_leaves_its_table_is_found(name):
    function, period = OVERRUNS[name]
    assert overrun_of(function).startswith(f"in period {period}, an index leaves")


@pytest.mark.parametrize("name", SOUND)
def test_a_read_that_is_inside_or_discarded_or_has_a_mode_is_allowed(name, compilations):
    assert overrun_of(SOUND[name]) is None
    assert not compilations


def test_a_vast_horizon_is_checked_at_its_end_in_little_memory():
    function = trace(lambda t: LONG[t // 10**8], jax.ShapeDtypeStruct((), np.int32))
    assert find_overrun(function, 10**9) is None
    assert find_overrun(function, 10**9 + 1).startswith(f"in period {10**9},")


def dense(prices):
    return lambda t: jaxdp.dense_mdp(np.ones((1, 1, 1)), prices(t).reshape(1, 1))


def by_step(prices, **options):
    def step(t, state, action, event):
        chance = jnp.where(event == 0, LONG[t] / 10, 1 - LONG[t] / 10)
        return chance, event, prices(t) * action

    return lambda t: jaxdp.function_mdp(step, t, states=2, num_actions=2, num_events=2, **options)


@pytest.mark.parametrize("build", [dense, by_step, lambda f: by_step(f, tabulate=False)])
def test_a_short_table_is_refused_under_jit_too(build):
    def plan(prices):
        return jaxdp.backward_induction(build(lambda t: prices[t]), 10)

    for call in (plan, jax.jit(plan), jax.grad(lambda x: plan(x).value[0, 0])):
        with pytest.raises(ValueError, match=r"period 3, .* shape \(3,\), in line \d+ of test_ov"):
            call(SHORT)


def test_every_function_of_the_period_is_checked():
    models, policy = dense(lambda t: SHORT[t]), np.zeros(1, int)
    for call in (
        lambda: jaxdp.evaluate_policy(models, policy, 1.0, horizon=10),
        lambda: jaxdp.regret(models, policy, 1.0, horizon=10),
        lambda: jaxdp.occupancy(models, policy, 1.0, horizon=10),
        lambda: jaxdp.sample_trajectory(models, policy, jax.random.key(0), 10),
    ):
        with pytest.raises(ValueError, match="in period 3"):
            call()


def test_a_guard_with_a_traced_length_is_allowed():
    def total(prices, length):
        models = dense(lambda t: jnp.where(t < length, prices[t], 0))
        return jaxdp.backward_induction(models, 10).value[0, 0]

    assert jax.jit(total)(SHORT, 3) == 6
