"""Checking an answer by NumPy and SciPy, in float64, with no code of jaxdp's solvers.

`solve` hands a small model to `jaxdp.reference`. `evaluate` finds what one policy earns in a model
of any size, from its list of transitions. Each answer carries a bound on its own error.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxdp import reference
from jaxdp.files.labelled import kind_of, transitions_of
from jaxdp.models import capabilities
from jaxdp.models.dense import to_dense
from jaxdp.models.grid import GridMDP
from jaxdp.models.transitions import Transitions, joined
from jaxdp.textbook.model import MDP

_BLOCK_ENTRIES = 2**22
"""Transitions read at a time."""
_MOST_WORK = 10**10
"""Multiply-adds for one linear system: some seconds."""
_MOST_FACTOR_ENTRIES = 3 * 10**7
_LEAST_STEPS, _MOST_STEPS = 20, 10**4
"""Of BiCGSTAB, whatever the size."""


class Answer(NamedTuple):
    """A policy, and what it earns to within `error_bound`."""

    value: np.ndarray
    """`[S]`, NaN where rewards may go on forever at gamma 1."""
    policy: np.ndarray
    error_bound: float
    method: str


class NotCheckable(ValueError):
    """The model has no fixed transitions to hand over, as a robust one has none."""


def solve(
    mdp: MDP,
    gamma: float | None,
    horizon: int | None = None,
    temperature: float | None = None,
    first: np.ndarray | None = None,
) -> Answer:
    """The reference's answer, found from the actions `first` if they are given.

    With no gamma the values are the best gains, and with a horizon those of the first decision.
    Otherwise gamma must be below 1.
    """
    transitions, rewards = (np.asarray(x, np.float64) for x in _dense_arrays(mdp))
    terminal = np.asarray(mdp.terminal)
    if first is not None and not np.isfinite(rewards[np.arange(len(first)), first]).all():
        first = None

    def rounding(value: np.ndarray) -> float:
        # Each term of an expectation is rounded once when it is stored, and once when it is added.
        terms = 2 * np.count_nonzero(transitions, axis=2).max() + mdp.num_actions + 4
        size = np.abs(rewards[np.isfinite(rewards)]).max() + np.abs(value).max()
        return float(terms * np.finfo(mdp.dtype).eps * (size + (temperature or 0)))

    policy: np.ndarray
    if gamma is None:
        gains, bias, policy = reference.average_reward(transitions, rewards, first)
        margin = reference.AVERAGE_MARGIN / np.finfo(float).eps
        return Answer(gains, policy, margin * rounding(bias), "policy iteration")
    if horizon is not None:
        values = reference.backward_induction(
            transitions, rewards, horizon, gamma, temperature=temperature, terminal=terminal
        )
        policy = reference.greedy(reference.q_values(transitions, rewards, values[1], gamma))
        return Answer(values[0], policy, horizon * rounding(values), "backward induction")
    if temperature is None:
        value, policy = reference.policy_iteration(transitions, rewards, gamma, first)
    else:
        value, policy = reference.soft_policy_iteration(
            transitions, rewards, gamma, temperature, terminal
        )
    backup = reference.backup(transitions, rewards, value, gamma, temperature, terminal)
    residual = np.abs(backup - value).max() + rounding(value)
    return Answer(value, policy, float(residual / (1 - gamma)), "policy iteration")


def _dense_arrays(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """A grid is built again by the reference, so that its moves are checked too."""
    if isinstance(mdp, GridMDP):
        cells = mdp.walls, mdp.terminal, mdp.cell_rewards
        maps = (np.asarray(x).reshape(mdp.rows, mdp.cols) for x in cells)
        return reference.gridworld(mdp.rows, mdp.cols, float(mdp.slip), *maps)
    try:
        return to_dense(mdp)
    except ValueError as error:
        raise NotCheckable from error


def evaluate(mdp: MDP, policy: np.ndarray, gamma: float, guess: np.ndarray) -> Answer:
    """Solve `V = r + gamma P V` for actions `[S]`. `guess` may save work, and is not trusted.

    If `(I - gamma P) t >= 1` for some `t >= 0`, no value is further off than `max(t)` times the
    residual. Below gamma 1, `t = 1 / (1 - gamma)` will do.
    """
    count, entries = mdp.num_states, _transitions_taken(mdp, policy)
    moves, paid, size, terms = _sum_rows(entries, entries.state, (count, count))
    # As in the model, gains and losses that cancel to within their rounding are exactly 0.
    is_free = abs(paid) <= 2 * terms * np.finfo(mdp.dtype).eps * size
    value, unknown = np.zeros(count), np.ones(count, bool)
    if gamma == 1:
        unknown = _may_reach(moves, ~is_free)
        may_end = ~unknown | (np.bincount(entries.state[entries.done], minlength=count) > 0)
        endless = _may_reach(moves, ~_may_reach(moves, may_end))
        value[endless], unknown = np.nan, unknown & ~endless
        moves = moves[unknown][:, unknown]
    if not unknown.any():
        return Answer(value, policy, 0.0, "graph search")

    system = _System(sparse.eye_array(moves.shape[0], format="csr") - gamma * moves, terms)
    start = np.nan_to_num(guess[unknown].astype(float), posinf=0, neginf=0)
    value[unknown] = found = system.solve(paid[unknown], start)
    steps = 1 / (1 - gamma) if gamma < 1 else system.most_steps(abs(found))
    rounding = system.rounding(found) + terms * np.finfo(float).eps * size.max()
    residual = np.abs(paid[unknown] - system.matrix @ found).max() + rounding
    return Answer(value, policy, float(steps * residual), system.method)


def evaluate_plan(mdp: MDP, plan: np.ndarray, gamma: float, final: np.ndarray) -> Answer:
    """What actions `[H, S]` earn from the first decision on, given the value after the last."""
    count, entries = mdp.num_states, transitions_of(mdp)
    rows = entries.state.astype(np.int64) * mdp.num_actions + entries.action
    moves, paid, sizes, terms = _sum_rows(entries, rows, (count * mdp.num_actions, count))
    value, size = final.astype(float), 0.0
    for actions in plan[::-1]:
        taken = np.arange(count) * mdp.num_actions + actions
        size = max(size, np.abs(value[np.isfinite(value)]).max(initial=0))
        value = paid[taken] + (gamma * (moves[taken] @ value) if gamma else 0)  # It may hold -inf.
    rounding = terms * np.finfo(float).eps * (size + sizes.max())
    return Answer(value, plan, float(len(plan) * rounding), "sparse products")


def _sum_rows(entries: Transitions, rows: np.ndarray, shape: tuple[int, int]) -> tuple[Any, ...]:
    """The matrix in which each transition lies in the given row, in float64.

    With it come each row's mean reward, its mean |reward|, and the most roundings in one mean.
    """
    _, _, next_state, chance, reward, done = entries
    chance = chance / np.bincount(rows, chance, shape[0])[rows]
    paid, size = (np.bincount(rows, chance * x, shape[0]) for x in (reward, abs(reward)))
    goes_on = (chance > 0) & ~done
    moves = sparse.csr_array((chance[goes_on], (rows[goes_on], next_state[goes_on])), shape)
    return moves, paid, size, np.bincount(rows).max(initial=0) + 4


def _transitions_taken(mdp: MDP, policy: np.ndarray) -> Transitions:
    def taken(entries: Transitions) -> Transitions:
        keep = (entries.action == policy[entries.state]) & (entries.probability > 0)
        return Transitions(*(np.asarray(x)[keep] for x in entries))

    count = mdp.num_states * mdp.num_actions * mdp.row_length
    if count <= _BLOCK_ENTRIES or not kind_of(type(mdp)) or hasattr(mdp, "listed"):
        return taken(transitions_of(mdp))
    # The list for all actions may not fit in memory, so the states are taken a block at a time.
    parts, every = [], np.arange(mdp.num_states, dtype=np.int32)
    for states in np.array_split(every, min(len(every), count // _BLOCK_ENTRIES)):
        outcomes = capabilities.outcomes_of_states(mdp, states)
        rows = [np.asarray(x)[np.arange(len(states)), policy[states]] for x in outcomes]
        state = np.repeat(states, rows[0].shape[1])
        parts.append(taken(Transitions(state, policy[state], *(x.ravel() for x in rows))))
    return joined(*parts)


def _may_reach(moves: Any, targets: np.ndarray) -> np.ndarray:
    """The states from which some path leads to a target."""
    if not targets.any():
        return targets
    sources = np.flatnonzero(targets)
    return np.isfinite(csgraph.dijkstra(moves.T, indices=sources, unweighted=True, min_only=True))


class _System:
    """`I - gamma P`: factored if the factors are sure to be small, and else solved iteratively.

    Neither way is enough alone. Iterating stalls on a long chain, and a random graph fills its
    factors in.
    """

    def __init__(self, matrix: Any, terms: int) -> None:
        self.matrix, self.terms = matrix, terms
        self.order = csgraph.reverse_cuthill_mckee(matrix)
        self.factors = self._factor()
        self.method = "sparse LU" if self.factors else "BiCGSTAB"

    def _factor(self) -> Any:
        """The LU factors, or None if they may be too large.

        This matrix needs no pivoting. Each row of a factor then stays between the row's first
        entry and the diagonal, so the size of the factors is known beforehand.
        """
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
