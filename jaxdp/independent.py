"""A policy's value by NumPy and SciPy, in float64, with no code of jaxdp's solvers.

Only the list of the model's transitions is read. The answer carries its own error bound: if
`(I - gamma P) t >= 1` for some `t >= 0`, no value is further off than `max(t)` times the residual.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxdp.files.listing import kind_of, transitions_of
from jaxdp.models.base import MDP
from jaxdp.models.outcomes import Transitions, joined

_BLOCK_ENTRIES = 2**22
"""Transitions read at a time."""
_MOST_WORK = 10**10
"""Multiply-adds for one linear system: some seconds."""
_MOST_FACTOR_ENTRIES = 3 * 10**7
_LEAST_STEPS, _MOST_STEPS = 20, 10**4
"""Of BiCGSTAB, whatever the size."""


class Evaluation(NamedTuple):
    """What a policy earns."""

    value: np.ndarray
    """`[S]`, NaN where rewards may go on forever at gamma 1."""
    error_bound: float
    method: str


def evaluate(mdp: MDP, policy: np.ndarray, gamma: float, guess: np.ndarray) -> Evaluation:
    """Solve `V = r + gamma P V` for actions `[S]`. `guess` may save work, and is not trusted."""
    count = mdp.num_states
    state, _, next_state, chance, reward, done = _transitions_taken(mdp, policy)
    chance = chance / np.bincount(state, chance, count)[state]
    paid, size = (np.bincount(state, chance * x, count) for x in (reward, abs(reward)))
    moves = sparse.csr_array((chance[~done], (state[~done], next_state[~done])), (count, count))
    terms = np.bincount(state).max(initial=0) + 4
    # As in the model, gains and losses that cancel to within their rounding are exactly 0.
    is_free = abs(paid) <= 2 * terms * np.finfo(mdp.dtype).eps * size
    value, unknown = np.zeros(count), np.ones(count, bool)
    if gamma == 1:
        unknown = _may_reach(moves, ~is_free)
        may_end = ~unknown | (np.bincount(state[done], minlength=count) > 0)
        endless = _may_reach(moves, ~_may_reach(moves, may_end))
        value[endless], unknown = np.nan, unknown & ~endless
        moves = moves[unknown][:, unknown]
    if not unknown.any():
        return Evaluation(value, 0.0, "graph search")

    system = _System(sparse.eye_array(moves.shape[0], format="csr") - gamma * moves, terms)
    start = np.nan_to_num(guess[unknown].astype(float), posinf=0, neginf=0)
    value[unknown] = found = system.solve(paid[unknown], start)
    steps = 1 / (1 - gamma) if gamma < 1 else system.most_steps(abs(found))
    rounding = system.rounding(found) + terms * np.finfo(float).eps * size.max()
    residual = np.abs(paid[unknown] - system.matrix @ found).max() + rounding
    return Evaluation(value, float(steps * residual), system.method)


def _transitions_taken(mdp: MDP, policy: np.ndarray) -> Transitions:
    def taken(entries: Transitions) -> Transitions:
        keep = (entries.action == policy[entries.state]) & (entries.probability > 0)
        return Transitions(*(np.asarray(x)[keep] for x in entries))

    count = mdp.num_states * mdp.num_actions * mdp.row_length
    if count <= _BLOCK_ENTRIES or not kind_of(type(mdp)) or type(mdp).listed is not MDP.listed:
        entries = taken(transitions_of(mdp))
    else:  # The list for all actions may not fit in memory.
        parts = []
        outcomes_of = jax.jit(jax.vmap(type(mdp).outcomes_of, (None, 0)))
        every = np.arange(mdp.num_states, dtype=np.int32)
        for states in np.array_split(every, min(len(every), count // _BLOCK_ENTRIES)):
            rows = [
                np.asarray(x)[np.arange(len(states)), policy[states]]
                for x in outcomes_of(mdp, states)
            ]
            state = np.repeat(states, rows[0].shape[1])
            parts.append(taken(Transitions(state, policy[state], *(x.ravel() for x in rows))))
        entries = joined(*parts)
    return entries._replace(
        probability=entries.probability.astype(float), reward=entries.reward.astype(float)
    )


def _may_reach(moves: Any, targets: np.ndarray) -> np.ndarray:
    """The states from which some path leads to a target."""
    if not targets.any():
        return targets
    sources = np.flatnonzero(targets)
    return np.isfinite(csgraph.dijkstra(moves.T, indices=sources, unweighted=True, min_only=True))


class _System:
    """`I - gamma P`: factored if the factors are sure to be small, and else solved iteratively."""

    def __init__(self, matrix: Any, terms: int) -> None:
        self.matrix, self.terms = matrix, terms
        self.order = csgraph.reverse_cuthill_mckee(matrix)
        self.factors = self._factor()
        self.method = "sparse LU" if self.factors else "BiCGSTAB"

    def _factor(self) -> Any:
        """Without pivoting, which an M-matrix does not need, the fill stays inside the envelope."""
        place, widths = np.argsort(self.order), np.zeros(len(self.order))
        rows, columns = (place[x] for x in self.matrix.tocoo().coords)
        np.maximum.at(widths, np.maximum(rows, columns), abs(rows - columns).astype(float))
        if widths @ widths > _MOST_WORK or (widths + 1).sum() > _MOST_FACTOR_ENTRIES:
            return None
        ordered = self.matrix[self.order][:, self.order].tocsc()
        try:
            return linalg.splu(ordered, permc_spec="NATURAL", diag_pivot_thresh=0)
        except (RuntimeError, MemoryError):  # It is singular in float64, or too large after all.
            return None

    def solve(self, right: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The best solution found."""
        if self.factors:
            found = np.empty(len(right))
            found[self.order] = self.factors.solve(right[self.order])
            return found
        # A step has two products with the matrix, and about a dozen operations on vectors.
        steps = _MOST_WORK // (2 * self.matrix.nnz + 12 * len(right))
        with np.errstate(all="ignore"):  # It can break down, and then the start is kept.
            limit = int(np.clip(steps, _LEAST_STEPS, _MOST_STEPS))
            found = linalg.bicgstab(self.matrix, right, start, rtol=1e-15, maxiter=limit)[0]
            return min(start, found, key=lambda x: np.abs(right - self.matrix @ x).max())

    def rounding(self, x: np.ndarray) -> float:
        """How far the computed `matrix @ x` can be from the true one."""
        return 2 * self.terms * np.finfo(float).eps * np.abs(x).max()

    def most_steps(self, guess: np.ndarray) -> float:
        """A bound on the expected length of an episode. Where every step costs, |V| gives one."""

        def bound(steps: np.ndarray) -> float:
            least = (self.matrix @ steps).min() - self.rounding(steps)
            return steps.max() / least if least > 0 and steps.min() >= 0 else np.inf

        if not self.factors and (known := bound(guess)) < np.inf:
            return known
        ones = np.ones(len(guess))
        return bound(self.solve(ones, ones))
