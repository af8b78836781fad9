"""Kernel launches, waits for the host and bytes read in a whole solve, compiled for an H100.

No card is needed and nothing is timed; see `h100`. A count that is over its budget fails.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.interpreters import mlir

import jaxdp
from experiments.benchmark import candidates, contenders, h100, textbook
from experiments.benchmark.h100 import Count, Trips
from experiments.benchmark.suites import Figures, Runs
from experiments.benchmark.workloads import TOL, WORKLOADS, random_sparse
from jaxdp import reference
from jaxdp.core import device
from jaxdp.core.discount import Discount
from jaxdp.fast.equation import solve_system
from jaxdp.sweeps import program as sweep_program
from jaxdp.textbook.chain import System
from jaxdp.unstable.on_demand import Rarity, run_jaxpr

MOST_KERNELS = 120
"""In `solve` under `jit` at gamma 0.99, with its rare branches."""


@contextlib.contextmanager
def _as_on_a_card() -> Iterator[None]:
    """Have jaxdp write the programs of one GPU, whatever runs them."""
    with (
        mock.patch.object(device, "platform", lambda: "gpu"),
        mock.patch.object(sweep_program, "_cores", lambda: 1),
        mock.patch.object(sweep_program, "_platform_of", lambda _: None),
    ):
        yield


def _measure(run: Callable[[], Any], compile_: Callable[[], tuple[Any, int]]) -> tuple[Count, Any]:
    """The count and the result of a run. `compile_` gives its program and its number of calls."""
    trips = Trips()
    with h100.labelled(trips):
        result = jax.block_until_ready(run())
    with h100.labelled():
        compiled, calls = compile_()
    return h100.Program(compiled.as_text()).count(trips, calls), result


def _jitted(function: Callable[..., Any], *arguments: Any) -> tuple[Count, Any]:
    return _measure(
        partial(jax.jit(function), *arguments),
        lambda: (h100.lower(function, *arguments).compile(), 1),
    )


def _without_rare_branches(solver: Callable[..., Any], mdp: jaxdp.MDP) -> tuple[Count, Any]:
    """What an eager call runs. It looks at the flags, and enters none of those branches."""

    def common(mdp: jaxdp.MDP) -> tuple[list[Any], Any]:
        traced = jax.make_jaxpr(solver)(mdp)
        return run_jaxpr(Rarity.COMMON, traced.jaxpr, (*traced.consts, *jax.tree.leaves(mdp)))

    count, ((value, *_), missed) = _jitted(common, mdp)
    assert not missed
    return count._replace(waits=count.waits + 1), value


def _swept(function: Callable[..., Any], axes: dict[str, Any]) -> tuple[Count, Any]:
    def compile_() -> tuple[Any, int]:
        traced, values = sweep_program.trace_setting(function, axes), list(axes.values())
        types = map(sweep_program._types, (traced.captured, values))
        layout = tuple(map(len, values)), None, (h100.card(),), True
        program = sweep_program._compile(traced.program, *types, *layout)  # type: ignore[call-overload,arg-type]
        return program.compiled._current[1], program.num_blocks

    count, result = _measure(partial(jaxdp.sweep, function, axes), compile_)
    return count._replace(waits=count.waits + 1), result


def _in_words(count: Count) -> str:
    return f"{count.launches:,} launches, {count.waits:,} waits, {count.bytes_read / 1e9:.3g} GB"


def _within(name: str, count: Count, budget: Sequence[float], figures: str) -> Figures:
    for what, found, most in zip(Count._fields, count, budget, strict=False):
        if found > most:
            raise AssertionError(f"{name}: {figures}; the budget of {what} is {most:,.0f}")
    return {name: figures}


class Row(NamedTuple):
    """One of our calls on a workload, and its budget in times of the textbook loop's counts."""

    workload: str
    method: str
    launches: float
    waits: float
    bytes_read: float


@_as_on_a_card()
def beside_the_textbook(*rows: Row) -> Figures:
    """Rows of one workload. The answers must agree."""
    workload, figures = WORKLOADS[rows[0].workload], Figures()
    loop, arguments = textbook.for_problems(list(workload.problems()), TOL)  # type: ignore[union-attr]
    theirs, expected = _jitted(loop, *arguments)
    for name, method, *shares in rows:
        if sweep := contenders.as_sweep(method, workload):
            ours, found = _swept(*sweep)
        else:
            solve = partial(jaxdp.solve, gamma=workload.gamma, tol=TOL)  # type: ignore[union-attr]
            ours, found = _without_rare_branches(solve, contenders.build_model(workload))  # type: ignore[arg-type]
        np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=0, atol=2 * TOL)
        budget = [share * x for share, x in zip(shares, theirs, strict=True)]
        text = f"{_in_words(ours)}; textbook loop {_in_words(theirs)}"
        figures |= _within(f"{name}, {method}", ours, budget, text)
    return figures


def _layers(levels: int = 100, width: int = 64) -> jaxdp.MDP:
    """Every step leads one level down, so a CPU would solve it in the order of its components."""
    successors, chances, rewards = random_sparse(levels * width, 4, 4)
    level = np.arange(levels * width) // width
    below = successors % width + width * np.maximum(level - 1, 0)[:, None, None]  # type: ignore[operator]
    return jaxdp.sparse_mdp(below, chances, rewards, terminal=level == 0)


@_as_on_a_card()
def small_steps() -> Figures:
    """The calls that are made of many small steps. None may wait for the host after each."""
    sweeps = partial(jaxdp.value_iteration, gamma=0.9, tol=TOL)
    grid, layers, figures = jaxdp.envs.gridworld(32, 32, slip=0.1), _layers(), Figures()
    stock = jaxdp.envs.perishable_inventory(3, tabulate=False)
    assert "components" not in jaxdp.choose_method(layers).method
    limited, in_place = partial(sweeps, max_iterations=500), partial(sweeps, update="gauss_seidel")
    calls: dict[str, tuple[Any, jaxdp.MDP, int, int]] = {  # With the most launches and waits.
        "100 levels, solve": (partial(jaxdp.solve, gamma=0.99), layers, 200, 6),
        "32x32 grid, max_iterations": (limited, grid, 420, 20),
        "32x32 grid, Gauss-Seidel": (in_place, grid, 300_000, 5),
        "inventory, untabulated": (sweeps, stock, 3200, 3),
    }
    for name, (solver, mdp, *budget) in calls.items():
        count = _without_rare_branches(lambda mdp, run=solver: run(mdp).value, mdp)[0]  # type: ignore[misc]
        figures |= _within(name, count, budget, _in_words(count))
    return figures


@_as_on_a_card()
def kernels(name: str) -> Figures:
    """The size of the whole program, which decides how long it takes to compile."""
    mdp = contenders.build_model(WORKLOADS[name])  # type: ignore[arg-type]
    text = h100.lower(partial(jaxdp.solve, gamma=0.99), mdp).compile().as_text() or ""
    if (count := h100.Program(text).fused_kernels) > MOST_KERNELS:
        raise AssertionError(f"{name}: {count} kernels; the budget is {MOST_KERNELS}")
    return {f"{name}, solve under jit at gamma 0.99": f"{count} kernels"}


@_as_on_a_card()
def slow_chain(states: int = 2000) -> Figures:
    """A ring that needs an elimination. Its program must call the host, and only in a branch."""
    onward = (np.arange(states) + 1) % states
    ring = jaxdp.sparse_mdp(
        onward[:, None, None], np.ones((states, 1, 1)), onward[:, None] / states
    )
    chain = System(ring, Discount(np.array(1 - 1e-7), np.array(1e-7)), ring.rewards[0])
    # With no card there is no backend to hand the Python function to. The call is the same.
    with mock.patch.object(mlir.ModuleContext, "get_backend"):
        lowered = h100.lower(solve_system, chain)
    lowered._lowering.compile_args["host_callbacks"] = ()  # type: ignore[attr-defined]
    program = h100.Program(lowered.compile().as_text() or "")
    branches = {
        branch
        for computation in program.computations.values()
        for each in computation.values()
        if each.kind == "conditional"
        for branch in each.branches
    }
    callers = {
        name
        for name, computation in program.computations.items()
        if any("python_gpu_callback" in each.text for each in computation.values())
    }
    if not (callers and callers <= branches):
        raise AssertionError(f"the host is called from {callers}, and not from one of {branches}")
    return {f"a ring of {states:,} states": "calls the host for an elimination, inside a branch"}


@_as_on_a_card()
def untried() -> Figures:
    """The candidates compile for the card, and the kernel is right in Pallas's interpreter."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # noqa: PLC0415

    from experiments.benchmark import one_kernel  # noqa: PLC0415

    gammas, slips = np.array([0.3, 0.6]), np.array([0.1, 0.4])
    small = jaxdp.envs.gridworld(5, 7)
    found = one_kernel.guesses(small, gammas, slips, TOL, InterpretGPUParams())
    for guess, gamma, slip in zip(found, gammas, slips, strict=True):
        exact = reference.policy_iteration(*reference.gridworld(5, 7, slip), gamma)[0]
        np.testing.assert_allclose(guess, exact, rtol=0, atol=TOL)
    mid: Any = WORKLOADS["sweep-mid"]
    large = jaxdp.envs.gridworld(mid.side, mid.side)
    kernel = h100.lower(partial(one_kernel.guesses, tol=TOL), large, *candidates.settings(mid))
    kernel.compile(candidates.LOOPS_ON_THE_CARD)
    return {"a grid solve in one kernel": "compiles, and is right in the interpreter"}


_ROWS = [
    [Row("random-sparse", "solve", 0.8, 0.75, 0.75)],
    [Row("dense", "solve", 3.3, 1.6, 0.55)],
    [Row("sweep-seeds", "solve", 0.5, 0.1, 0.1)],
    [
        Row("sweep-mid", "sweep", 0.31, 0.05, 0.08),
        Row("sweep-mid", "solve", 0.37, 0.05, 0.11),
        Row("sweep-mid", "solve on lists", 0.42, 0.05, 0.12),
    ],
]
RUNS: Runs = [
    *(partial(beside_the_textbook, *rows) for rows in _ROWS),
    small_steps,
    *(partial(kernels, name) for name in ("random-sparse", "dense")),
    slow_chain,
    untried,
]
