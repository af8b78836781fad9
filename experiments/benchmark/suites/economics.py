"""Staged models, build included, against an expert's own JAX, QuantEcon and mdpax."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse

import jaxdp
from experiments.benchmark import by_hand, contenders, staged_models
from experiments.benchmark.suites import Figures, Runs, once, peak, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import WORKLOADS

GAMMA, TOL = 0.98, 1e-6


def _against(ours: Callable[[], Any], rival: Callable[[], Any], name: str = "by hand") -> str:
    """Time two calls that give the same values."""
    first, value = once(ours)
    own, memory = warm(ours), peak()
    (rival_first, expected), theirs = once(rival), warm(rival)
    difference = np.abs(np.ravel(value) - np.ravel(expected)).max()
    assert difference <= 2 * TOL
    return (
        f"{seconds(own)}, {name} {seconds(theirs)}: {theirs / own:.3g}x; first call "
        f"{seconds(first)}, {name} {seconds(rival_first)}; difference {difference:.1e}; {memory}"
    )


def _save(p: dict[str, jax.Array]) -> jax.Array:
    solution = jaxdp.solve(staged_models.savings(p), GAMMA, tol=TOL)
    assert solution.converged
    return solution.value


def savings() -> Figures:
    """150 wealths and 100 incomes."""
    p = by_hand.savings()
    rival = partial(by_hand.choice_by_hand, by_hand.savings_reward, p, GAMMA)
    return {"savings": _against(partial(_save, p), rival)}


def savings_against_quantecon() -> Figures:
    """Its solve alone is timed. It multiplies the stages out, which takes about 2 GB."""
    if importlib.util.find_spec("quantecon") is None:
        return {"savings, QuantEcon": "quantecon is not installed"}
    from quantecon.markov import DiscreteDP  # noqa: PLC0415, it is optional

    p = by_hand.savings()
    ours, value = warm(partial(_save, p)), _save(p)
    wealths, incomes = np.arange(len(p["x"])), np.arange(len(p["z"]))
    rewards = np.asarray(by_hand.savings_reward(p, *np.ix_(wealths, incomes, wealths)))
    x, z, choice = np.nonzero(rewards > -np.inf)
    afterstates = sparse.kron(sparse.eye(len(wealths)), np.asarray(p["Q"]), format="csr")
    rows = afterstates[choice * len(incomes) + z]
    model = DiscreteDP(rewards[x, z, choice], rows, GAMMA, x * len(incomes) + z, choice)
    model.solve("mpi", max_iter=1)  # Numba compiles outside the clock.
    theirs, found = once(lambda: model.solve("mpi", epsilon=2 * TOL).v)
    difference = np.abs(value - found).max()
    assert difference <= 2 * TOL
    return {
        "savings, QuantEcon": f"{seconds(ours)}, its MPI {seconds(theirs)}: {theirs / ours:.3g}x; "
        f"difference {difference:.1e}"
    }


def large_savings() -> Figures:
    """1,000 wealths and 100 incomes, whose decisions are not stored."""
    time, _ = once(partial(_save, by_hand.savings(1000, 100)))
    return {"savings, 1,000 wealths": f"first call {seconds(time)}; {peak()}"}


def _compiled(function: Callable[..., Any], is_jitted: bool) -> tuple[Callable[..., Any], str]:
    return (jax.jit(function), "") if is_jitted else (function, ", traced by each call")


def seasonal(is_jitted: bool) -> Figures:
    """52 weeks and a capacity of 200."""
    chances, (plan, note) = by_hand.seasonal_demand(), _compiled(staged_models.seasonal, is_jitted)
    return {
        f"seasonal{note}": _against(
            lambda: np.asarray(plan(chances).value)[0], lambda: by_hand.seasonal_by_hand(chances)[0]
        )
    }


def airline(is_jitted: bool) -> Figures:
    """Two legs of 40 seats, and 300 periods."""
    requests, (plan, note) = by_hand.airline_requests(), _compiled(staged_models.airline, is_jitted)
    rival = partial(by_hand.airline_by_hand, requests)
    return {f"airline{note}": _against(partial(plan, requests), rival)}


def inventory() -> Figures:
    """Perishable goods with a life of 4, against mdpax's fastest method."""
    workload = WORKLOADS["inventory"]
    solve = contenders.ours(workload)[0].prepare(workload)
    (first, value), own = solve(), min(solve()[0] for _ in range(5))
    figures = f"{seconds(own)}; first call {seconds(first)}; {peak()}"
    (rival,) = (peer for peer in contenders.peers(workload) if peer.method == "PI")
    if not rival.is_installed:
        return {"inventory": f"{figures}; mdpax is not installed"}
    theirs, expected = rival.prepare(workload)()
    difference = np.ptp(value - expected) / 2  # It leaves out the constant that its stop implies.
    return {
        "inventory": f"{figures}; mdpax PI {seconds(theirs)}: {theirs / own:.3g}x; "
        f"difference {difference:.1e}"
    }


RUNS: Runs = [
    savings,
    savings_against_quantecon,
    large_savings,
    *(partial(run, is_jitted) for run in (seasonal, airline) for is_jitted in (True, False)),
    inventory,
]
