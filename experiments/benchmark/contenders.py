"""How each library is asked to solve a workload.

A contender prepares outside the clock, and returns a function that solves once. That function gives
the seconds spent in solve calls, and all the values. Each library is imported only where it is
used, since every contender runs in a process of its own.
"""

# ruff: noqa: PLC0415

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmark.workloads import (
    TOL,
    Grid,
    GridSweep,
    Inventory,
    Lists,
    ModelSweep,
    Stored,
    Workload,
    grid,
    random_dense,
)

Solve = Callable[[], tuple[float, np.ndarray]]
Sweep = tuple[Callable[..., Any], dict[str, np.ndarray]]
"""A function of one setting, and its axes."""
Listed = GridSweep | ModelSweep | Grid | Stored
"""The workloads that a peer is given as arrays."""


class Contender(NamedTuple):
    """One method of one library."""

    library: str
    method: str
    prepare: Callable[[Any], Solve]

    @property
    def is_installed(self) -> bool:
        """Whether the library can be imported."""
        return importlib.util.find_spec(self.library) is not None


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    begin = time.perf_counter()
    result = call()
    return time.perf_counter() - begin, result


def build_model(workload: Grid | Stored | Inventory, **options: Any) -> Any:
    """The workload as a jaxdp model."""
    import jaxdp

    if isinstance(workload, Grid):
        return jaxdp.envs.gridworld(workload.side, workload.side, slip=workload.slip, **options)
    if isinstance(workload, Inventory):
        return jaxdp.envs.perishable_inventory(workload.life, **options)
    next_states, probabilities, rewards = workload.lists()
    if next_states is None:
        return jaxdp.dense_mdp(probabilities, rewards, **options)
    return jaxdp.sparse_mdp(next_states, probabilities, rewards, **options)


def _grid_sweep(method: str, workload: GridSweep) -> Sweep:
    import jax.numpy as jnp

    import jaxdp

    side, axes = workload.side, workload.axes
    next_states, _, rewards = grid(side, 0)
    solver = jaxdp.solve if "solve" in method else jaxdp.value_iteration

    def values(gamma: Any, slip: Any) -> Any:
        if "lists" in method:
            chances = jnp.stack([1 - slip, slip / 2, slip / 2])
            chances = jnp.broadcast_to(chances, (*rewards.shape, 3))
            return solver(jaxdp.sparse_mdp(next_states, chances, rewards), gamma, tol=TOL).value
        return solver(jaxdp.envs.gridworld(side, side, slip=slip), gamma, tol=TOL).value

    return values, axes


def _model_sweep(workload: ModelSweep) -> Sweep:
    import jax

    import jaxdp

    models = [jaxdp.sparse_mdp(*lists) for lists in workload.models()]
    stack = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *models))

    def values(number: Any, gamma: Any) -> Any:
        mdp = models[0] if len(models) == 1 else jax.tree.map(lambda x: x[number], stack)
        return jaxdp.solve(mdp, gamma, tol=TOL).value

    return values, {"number": np.arange(len(models)), "gamma": workload.gammas}


def as_sweep(method: str, workload: Workload) -> Sweep | None:
    """What `jaxdp.sweep` is given for this workload, or None if it is a single model."""
    if isinstance(workload, GridSweep):
        return _grid_sweep(method, workload)
    return _model_sweep(workload) if isinstance(workload, ModelSweep) else None


def our_call(method: str, workload: Workload) -> Callable[[], Any]:
    """A call of jaxdp that gives all the values."""
    import jax

    import jaxdp

    if sweep := as_sweep(method, workload):
        function, axes = sweep
        if method == "plain vmap":
            plain = jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (0, None)))
            return functools.partial(plain, *axes.values())
        return functools.partial(jaxdp.sweep, jax.jit(function), axes)
    assert isinstance(workload, Grid | Stored | Inventory)
    # Tabulating a function model is part of solving it, so that goes on the clock.
    stored = None if isinstance(workload, Inventory) else build_model(workload)
    options = {"tabulate": False} if method == "matrix-free" else {}

    def call() -> Any:
        solution = jaxdp.solve(stored or build_model(workload, **options), workload.gamma, tol=TOL)
        assert solution.converged
        return solution.value

    return call


def _jaxdp(method: str, workload: Workload) -> Solve:
    import jax

    jax.config.update("jax_enable_x64", True)
    call = our_call(method, workload)

    def solve() -> tuple[float, np.ndarray]:
        seconds, value = _timed(lambda: jax.block_until_ready(call()))
        return seconds, np.asarray(value).ravel()

    return solve


@functools.cache
def _quantecon_models(dense: bool, workload: Listed) -> list[Any]:
    from quantecon.markov import DiscreteDP
    from scipy import sparse

    def build(lists: Lists, gamma: float) -> Any:
        if lists.next_states is None:
            return DiscreteDP(lists.rewards, lists.probabilities, gamma)
        states, actions, length = lists.next_states.shape
        pairs = np.arange(states * actions)
        entries = lists.probabilities.ravel(), (np.repeat(pairs, length), lists.next_states.ravel())
        matrix = sparse.csr_matrix(entries, shape=(len(pairs), states))
        if dense:
            return DiscreteDP(
                lists.rewards, matrix.toarray().reshape(states, actions, states), gamma
            )
        return DiscreteDP(lists.rewards.ravel(), matrix, gamma, *np.divmod(pairs, actions))

    for tiny in (grid(2, 0.1), random_dense(2, 2)):  # Numba compiles outside the clock.
        for method in ("vi", "mpi", "pi"):
            build(tiny, 0.5).solve(method)
    return [build(*problem) for problem in workload.problems()]


def _quantecon(method: str, dense: bool, workload: Listed) -> Solve:
    models = _quantecon_models(dense, workload)

    def solve() -> tuple[float, np.ndarray]:
        # Its values are within epsilon / 2 of the truth.
        seconds, results = _timed(
            lambda: [model.solve(method, epsilon=2 * TOL, max_iter=10**7) for model in models]
        )
        return seconds, np.concatenate([result.v for result in results])

    return solve


@functools.cache
def _mdpsolver_rows(workload: Listed) -> list[tuple[dict[str, Any], float]]:
    converted: dict[int, dict[str, Any]] = {}
    problems = list(workload.problems())
    for lists, _ in problems:
        if id(lists) not in converted:
            rows = {"tranMatWithZeros": lists.probabilities.tolist()}
            if lists.next_states is not None:
                rows = _merged(lists.next_states, rows["tranMatWithZeros"])
            converted[id(lists)] = {"rewards": lists.rewards.tolist(), **rows}
    return [(converted[id(lists)], gamma) for lists, gamma in problems]


def _mdpsolver_models(workload: Listed) -> list[Any]:
    import mdpsolver

    models = []
    for rows, gamma in _mdpsolver_rows(workload):
        models.append(mdpsolver.model())
        models[-1].mdp(discount=gamma, **rows)
    return models


_unsolved_models = functools.cache(_mdpsolver_models)


def _mdpsolver(algorithm: str, update: str, parallel: bool, workload: Listed) -> Solve:
    unsolved = [_unsolved_models(workload)]
    options = {
        "algorithm": algorithm,
        "update": update,
        "parallel": parallel,
        "makeFinalCheck": False,
    }

    def solve() -> tuple[float, np.ndarray]:
        # A solved model would start from its answer, so each run needs new ones.
        models = unsolved.pop() if unsolved else _mdpsolver_models(workload)
        seconds, _ = _timed(lambda: [model.solve(tolerance=TOL, **options) for model in models])
        return seconds, np.concatenate([model.getValueVector() for model in models])

    return solve


def _merged(next_states: np.ndarray, probabilities: Any) -> dict[str, Any]:
    """Each row with its repeated successors added up, as mdpsolver expects."""

    def merge(columns: list[int], chances: list[float]) -> dict[int, float]:
        row: dict[int, float] = {}
        for column, chance in zip(columns, chances, strict=True):
            if chance:
                row[column] = row.get(column, 0) + chance
        return row

    rows = [
        list(map(merge, *state)) for state in zip(next_states.tolist(), probabilities, strict=True)
    ]
    return {
        "tranMatColumns": [[list(row) for row in state] for state in rows],
        "tranMatProbs": [[list(row.values()) for row in state] for state in rows],
    }


def _mdpax(method: str, workload: Inventory) -> Solve:
    import jax

    jax.config.update("jax_enable_x64", True)
    from mdpax import solvers
    from mdpax.problems.perishable_inventory.de_moor_single_product import (
        DeMoorSingleProductPerishable,
    )

    problem = DeMoorSingleProductPerishable(max_useful_life=workload.life)
    solver = getattr(solvers, method)(problem=problem, gamma=workload.gamma, epsilon=TOL, verbose=0)
    cold = {name: getattr(solver, name) for name in ("values", "policy", "iteration")}
    solver.solve(max_iterations=1)  # Compile outside the clock.

    def solve() -> tuple[float, np.ndarray]:
        vars(solver).update(cold)
        return _timed(lambda: np.asarray(solver.solve(max_iterations=10**6).values))

    return solve


def ours(workload: Workload) -> list[Contender]:
    """The call whose time is reported, and then any other that is shown beside it."""
    methods = {
        GridSweep: ["sweep", "plain vmap", "solve", "solve on lists"],
        Inventory: ["solve", "matrix-free"],
    }.get(type(workload), ["solve"])
    return [Contender("jaxdp", method, functools.partial(_jaxdp, method)) for method in methods]


def peers(workload: Workload) -> list[Contender]:
    """Every method of every peer that takes this workload."""
    if isinstance(workload, Inventory):
        methods = {
            "VI": "ValueIteration",
            "semi-async VI": "SemiAsyncValueIteration",
            "PI": "PolicyIteration",
        }
        return [
            Contender("mdpax", name, functools.partial(_mdpax, cls))
            for name, cls in methods.items()
        ]
    is_tiny = isinstance(workload, GridSweep) and workload.side <= 8
    quantecon = [
        Contender(
            "quantecon",
            method.upper() + ", dense" * dense,
            functools.partial(_quantecon, method, dense),
        )
        for method in ("mpi", "vi", "pi")
        for dense in ([True, False] if is_tiny else [False])
    ]
    styles = [
        ("standard", False, ""),
        ("standard", True, ", parallel"),
        ("gs", False, ", in place"),
    ]
    return quantecon + [
        Contender(
            "mdpsolver",
            algorithm.upper() + label,
            functools.partial(_mdpsolver, algorithm, update, parallel),
        )
        for algorithm in ("vi", "mpi", "pi")
        for update, parallel, label in styles
    ]


def build_once(library: str, workload: Any) -> None:
    """Build a peer's models now, for the copies of this process that will try its methods."""
    if library == "quantecon":
        _quantecon_models(False, workload)
    elif library == "mdpsolver":
        _unsolved_models(workload)
