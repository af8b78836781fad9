"""The problems, as plain arrays that every solver is given."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

TOL = 1e-6


class Lists(NamedTuple):
    """Successor lists `[S, A, K]` and rewards `[S, A]`. Dense rows have no `next_states`."""

    next_states: np.ndarray | None
    probabilities: np.ndarray
    rewards: np.ndarray


def grid(side: int, slip: float) -> Lists:
    """The default gridworld. Its last cell absorbs and pays nothing."""
    row, col = np.divmod(np.arange(side * side), side)
    moves = [(-1, 0), (1, 0), (0, -1), (0, 1)]
    lands = [np.clip(row + r, 0, side - 1) * side + np.clip(col + c, 0, side - 1) for r, c in moves]
    next_states = np.stack(lands, 1)[:, [[0, 2, 3], [1, 2, 3], [2, 0, 1], [3, 0, 1]]]
    next_states[-1] = side * side - 1
    rewards = np.full((side * side, 4), -1.0)
    rewards[-1] = 0
    return Lists(
        next_states, np.broadcast_to([1 - slip, slip / 2, slip / 2], next_states.shape), rewards
    )


def random_sparse(states: int, actions: int, successors: int, seed: int = 0) -> Lists:
    """Uniform successors with Dirichlet(1) weights, and rewards in [0, 1)."""
    rng = np.random.default_rng(seed)
    weights = rng.standard_exponential((states, actions, successors))
    weights /= weights.sum(-1, keepdims=True)
    next_states = rng.integers(states, size=weights.shape, dtype=np.int32)
    return Lists(next_states, weights, rng.random((states, actions)))


def random_dense(states: int, actions: int) -> Lists:
    """Dirichlet(1) rows, and rewards in [0, 1)."""
    rng = np.random.default_rng(0)
    return Lists(
        None, rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions))
    )


def rainy_taxi() -> list[Lists]:
    """Gymnasium's Taxi in the rain, with one more state that absorbs its ends."""
    import gymnasium  # noqa: PLC0415, only this workload needs it

    table = gymnasium.make("Taxi-v4", is_rainy=True).unwrapped.P  # type: ignore[attr-defined]
    end = len(table)
    lists = Lists(np.full((end + 1, 6, 3), end), np.zeros((end + 1, 6, 3)), np.zeros((end + 1, 6)))
    assert lists.next_states is not None
    lists.probabilities[end, :, 0] = 1
    for state, action in np.ndindex(end, 6):
        for k, (chance, following, reward, done) in enumerate(table[state][action]):
            lists.next_states[state, action, k] = end if done else following
            lists.probabilities[state, action, k] = chance
            lists.rewards[state, action] += chance * reward
    return [lists]


def seeded_models() -> list[Lists]:
    """64 small random models."""
    return [random_sparse(200, 5, 5, seed) for seed in range(64)]


@dataclasses.dataclass(frozen=True)
class ModelSweep:
    """Every value of some models of one shape, over a number of gammas."""

    models: Callable[[], list[Lists]]
    count: int

    @property
    def gammas(self) -> np.ndarray:
        """The settings."""
        return np.linspace(0.5, 0.999, self.count)

    def problems(self) -> Iterator[tuple[Lists, float]]:
        """Each setting's model and gamma, in the order of a sweep's results."""
        return ((lists, float(gamma)) for lists in self.models() for gamma in self.gammas)


@dataclasses.dataclass(frozen=True)
class GridSweep:
    """Every value of a grid, over as many gammas as slips."""

    side: int
    count: int

    @property
    def axes(self) -> dict[str, np.ndarray]:
        """The settings."""
        return {
            "gamma": np.linspace(0.5, 0.999, self.count),
            "slip": np.linspace(0, 0.5, self.count),
        }

    def problems(self) -> Iterator[tuple[Lists, float]]:
        """Each setting's model and gamma, in the order of a sweep's results."""
        models = [grid(self.side, slip) for slip in self.axes["slip"]]
        return ((lists, float(gamma)) for gamma in self.axes["gamma"] for lists in models)


@dataclasses.dataclass(frozen=True)
class Stored:
    """One model that is given as arrays."""

    lists: Callable[[], Lists]
    gamma: float

    def problems(self) -> Iterator[tuple[Lists, float]]:
        """The model and gamma."""
        yield self.lists(), self.gamma


@dataclasses.dataclass(frozen=True)
class Grid:
    """One large grid, which jaxdp is given as a gridworld."""

    side: int
    slip: float
    gamma: float

    def problems(self) -> Iterator[tuple[Lists, float]]:
        """The model and gamma."""
        yield grid(self.side, self.slip), self.gamma


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The perishable inventory, which is given as a function."""

    life: int
    gamma: float = 0.99


Workload = GridSweep | ModelSweep | Stored | Grid | Inventory

WORKLOADS: dict[str, Workload] = {
    "sweep-small": GridSweep(4, 64),
    "sweep-mid": GridSweep(32, 32),
    "sweep-taxi": ModelSweep(rainy_taxi, 512),
    "sweep-seeds": ModelSweep(seeded_models, 32),
    "grid-million": Grid(1000, 0.1, 0.99),
    "grid-as-sparse": Stored(functools.partial(grid, 300, 0.1), 0.999),
    "random-sparse": Stored(functools.partial(random_sparse, 10**5, 8, 8), 0.99),
    "dense": Stored(functools.partial(random_dense, 1000, 50), 0.999),
    "inventory": Inventory(4),
}
