"""The features of docs/rl.md beside the loops that a user would write, and beside Storm."""

import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from experiments.benchmark import rl_by_hand as by_hand
from experiments.benchmark.suites import Figures, Runs, once, peak, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import TOL, random_sparse
from jaxdp.models import capabilities

GAMMA, RADIUS, HORIZON = 0.95, 0.2, 100
Call = Callable[[], Any]


def _beside(ours: Call, theirs: Call, rival: str = "by hand", tol: float = 2 * TOL) -> str:
    """Both times and their ratio, once the answers agree."""
    (first, found), (their_first, expected) = once(ours), once(theirs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tol)
    later, their_later = warm(ours), warm(theirs)
    return (
        f"first call {seconds(first)}, warm {seconds(later)}; {rival} {seconds(their_first)}, "
        f"warm {seconds(their_later)}: {their_later / later:.2g}x"
    )


def _walk(side: int, _: None, cell: Array, action: Array, event: Array) -> tuple[Any, ...]:
    move = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[(action + event - 1) % 4]
    cell = jnp.clip(cell + move, 0, side - 1)
    return jnp.where(event == 1, 0.8, 0.1), cell, -1.0, (cell == side - 1).all()


def exploring() -> Figures:
    """A slippery grid of 10^6 cells. Only `explore` goes on to check and build the model."""
    step, sizes = partial(_walk, 1000), {"num_actions": 4, "num_events": 3}
    ours, found = once(lambda: jaxdp.explore(step, start=np.zeros(2, int), **sizes, progress=False))  # type: ignore[arg-type]
    memory = peak()
    theirs, states = once(lambda: len(by_hand.search(step, (0, 0), *sizes.values())))
    assert states == found.mdp.num_states
    return {
        "explore, 10^6 states": (
            f"{seconds(ours)}, {memory}; by hand {seconds(theirs)}: {theirs / ours:.2g}x"
        )
    }


def horizons() -> Figures:
    """Planning, and then evaluating and following the plan."""
    lists = tuple(map(jnp.asarray, random_sparse(10**4, 4, 4)))
    mdp = jaxdp.sparse_mdp(*lists)
    policies = jnp.asarray(
        np.random.default_rng(0).integers(4, size=(HORIZON, 10**4), dtype=np.int32)
    )
    size = f"10^4 states, {HORIZON} periods"
    return {
        f"backward_induction, {size}": _beside(
            lambda: jaxdp.backward_induction(mdp, HORIZON).value[0],
            lambda: by_hand.plan(*lists, HORIZON)[0][0],
        ),
        f"evaluate_policy, {size}": _beside(
            lambda: jaxdp.evaluate_policy(mdp, policies, 1.0, horizon=HORIZON).value[0],
            lambda: by_hand.evaluate(*lists, policies)[0],
        ),
        f"occupancy, {size}": _beside(
            lambda: jaxdp.occupancy(mdp, policies, 1.0, horizon=HORIZON),
            lambda: by_hand.occupancy(*lists[:2], policies),
        ),
    }


def many_rewards() -> Figures:
    """A dense model of 400 states under one policy."""
    rng, size = np.random.default_rng(0), 400
    transitions = jnp.asarray(rng.dirichlet(np.ones(size), (size, 4)))
    mdp, policy = jaxdp.dense_mdp(transitions, 0.0), jnp.asarray(rng.integers(4, size=size))
    rewards, identity = jnp.asarray(rng.normal(size=(size, 64))), jnp.eye(size)
    ours = partial(jaxdp.successor_representation, mdp, policy, GAMMA)
    theirs = partial(by_hand.representation, transitions, policy, gamma=GAMMA)

    @jax.jit
    def by_lane(mdp: jaxdp.MDP, rewards: Array) -> Array:
        def value(column: Array) -> Array:
            return jaxdp.evaluate_policy(jaxdp.with_rewards(mdp, column), policy, GAMMA).value

        return jax.vmap(value, 1, 1)(rewards)

    return {
        "successor_representation, 400 states": _beside(ours, partial(theirs, identity)),
        "the same, 64 rewards": _beside(partial(ours, features=rewards), partial(theirs, rewards)),
        "64 rewards by vmap over evaluate_policy": _beside(
            partial(by_lane, mdp, rewards), partial(theirs, rewards)
        ),
    }


def _intervals(size: int) -> tuple[Any, ...]:
    next_states, chances, rewards = random_sparse(size, 4, 4)
    return next_states, 0.8 * chances, np.minimum(1.2 * chances, 1), abs(rewards)


def robust() -> Figures:
    """Solving, and the cost of one backup."""
    lists, bounded = (
        tuple(map(jnp.asarray, x)) for x in (random_sparse(10**4, 4, 8), _intervals(10**4))
    )
    ball, interval = (
        jaxdp.robust_mdp(jaxdp.sparse_mdp(*lists), RADIUS),
        jaxdp.interval_mdp(*bounded),
    )
    figures = {
        "robust_mdp, 10^4 states": _beside(
            lambda: jaxdp.solve(ball, GAMMA, tol=TOL).value,
            lambda: by_hand.ball(*lists, RADIUS, GAMMA, TOL),
        ),
        "interval_mdp, 10^4 states": _beside(
            lambda: jaxdp.solve(interval, GAMMA, tol=TOL).value,
            lambda: by_hand.intervals(*bounded, GAMMA, TOL),
        ),
    }
    backups = jax.jit(lambda mdp, count: capabilities.backups(mdp, mdp.start, GAMMA, count))
    for length in (4, 8, 16):
        plain = jaxdp.sparse_mdp(*random_sparse(10**5, 4, length))
        cost, base = (
            warm(partial(backups, x, 8)) for x in (jaxdp.robust_mdp(plain, RADIUS), plain)
        )
        figures[f"robust backup, 10^5 states, {length} successors"] = (
            f"{cost / base:.1f} plain ones"
        )
    return figures


def constrained() -> Figures:
    """A budget between the costs of the cheapest policy and of the best one."""
    lists = random_sparse(1000, 4, 4)
    mdp, costs = jaxdp.sparse_mdp(*lists), np.random.default_rng(1).random((1000, 4))
    budget = 0.35 / (1 - GAMMA)
    return {
        "solve_constrained, 1,000 states": _beside(
            lambda: jaxdp.solve_constrained(mdp, GAMMA, costs, budget).value[0],
            lambda: by_hand.constrained(lists, costs, budget, GAMMA),
            "SciPy's linear program",
        )
    }


def _write_drn(path: Path, next_states: Any, lower: Any, upper: Any, rewards: Any) -> None:
    """Storm's explicit format. The discount becomes a chance of moving to one more state."""
    size, leak = len(rewards), f"[{1 - GAMMA!r}, {1 - GAMMA!r}]"
    head = f"@nr_states\n{size + 1}\n@nr_choices\n{rewards.size + 1}\n@model"
    lines = [f"@type: MDP\n@value_type: double-interval\n@parameters\n\n@reward_models\nr\n{head}"]
    tables = (x.tolist() for x in (next_states, GAMMA * lower, GAMMA * upper, rewards))
    for state, rows in enumerate(zip(*tables, strict=True)):
        lines.append(f"state {state} [0]" + (" init" if state == 0 else ""))
        for action, (*row, reward) in enumerate(zip(*rows, strict=True)):
            lines.append(f"\taction {action} [{reward!r}]")
            lines += [
                f"\t\t{to} : [{low!r}, {high!r}]"
                for to, low, high in sorted(zip(*row, strict=True))
            ]
            lines.append(f"\t\t{size} : {leak}")
    lines.append(f"state {size} [0] end\n\taction 0 [0]\n\t\t{size} : [1, 1]\n")
    path.write_text("\n".join(lines), encoding="utf-8")


def storm() -> Figures:
    """An interval model. Storm runs with its defaults, whose stop is looser than ours."""
    stormpy, size = importlib.import_module("stormpy"), 10**5
    next_states, *rest = _intervals(size)
    # Storm would merge a successor that is listed twice.
    next_states = (np.sort(next_states) + np.arange(4)) % size
    with tempfile.TemporaryDirectory() as folder:
        _write_drn(path := Path(folder, "model.drn"), next_states, *rest)
        model = stormpy.build_model_from_drn[stormpy.Interval](str(path))
    goal, mode = (
        stormpy.parse_property('Rmax=? [F "end"]'),
        stormpy.UncertaintyResolutionMode.ROBUST,
    )
    mdp = jaxdp.interval_mdp(next_states, *rest)
    return {
        "interval_mdp, 10^5 states": _beside(
            lambda: jaxdp.solve(mdp, GAMMA, tol=TOL).value[0],
            lambda: stormpy.model_checking(model, goal, uncertainty_resolution_mode=mode).get_value(
                0
            ),
            "Storm",
            tol=1e-3,
        )
    }


RUNS: Runs = [exploring, horizons, many_rewards, robust, constrained]
RUNS += [storm] if importlib.util.find_spec("stormpy") else []
