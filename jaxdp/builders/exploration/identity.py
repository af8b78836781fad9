"""Checking that `identify` loses nothing: states that count as one must behave alike.

The model has the transitions of the first state found with each key. Other states with that key
are expanded by the true step, and must give the same chances of the same next keys, for the same
rewards. Two kinds are tried. Each state's twin, another that the search came across, tests every
state once. Rollouts test what only shows after many steps, such as a counter that reaches a limit.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxdp.builders.exploration.search import (
    NOWHERE,
    Expansion,
    Found,
    Simulator,
    number_successors,
)
from jaxdp.builders.rows import Given

ROLLOUT_STEPS = 1000
_ROUNDINGS = 8
"""XLA may round one formula differently in two programs, but by no more than this many times."""


class _Rows(NamedTuple):
    """Transitions `[n, A, K]`, in which those that cannot happen have no chance and no reward."""

    chances: np.ndarray
    rewards: np.ndarray
    successors: np.ndarray

    @classmethod
    def of(cls, given: Given, ends: np.ndarray) -> "_Rows":
        """From transitions whose next states are numbers. Where `ends`, they count as done."""
        possible = Expansion(given).possible
        chances, rewards = (np.where(possible, x, 0) for x in (given.probabilities, given.rewards))
        chances = chances.astype(np.float64)
        chances /= np.where(possible, chances.sum(-1, keepdims=True), 1)
        return cls(
            chances, rewards, np.where(given.done | ends | ~possible, NOWHERE, given.next_states)
        )


class _Checker:
    """Compares true states with the states that stand for them in a model."""

    def __init__(self, simulator: Simulator, found: Found, model: Given) -> None:
        self.simulator, self.found, self.model = simulator, found, model
        self.tolerance = _ROUNDINGS * np.finfo(model.rewards.dtype).eps
        # A reward near 0 may be what is left of larger terms, and so carry their rounding.
        self.least_size = min(1, abs(model.rewards[Expansion(model).possible]).max(initial=0))

    def compare(
        self, states: np.ndarray, numbers: np.ndarray, steps: np.ndarray
    ) -> tuple[Any, Any]:
        """Refuse any difference. Returns the true next states `[n, A, E, W]` and their numbers."""
        expansion = self.simulator.expand(states)
        true, model = expansion.given, Given(*(x[numbers] for x in self.model))
        self._compare_choices(true, model, states, numbers, steps)

        # The model may leave a time limit to the planner. Where that limit ends the episode, only
        # the rewards must agree.
        is_last = steps + 1 == self.found.horizon
        all_end = (true.done | ~expansion.possible).all((1, 2))
        ends = (is_last & all_end)[:, None, None] | expansion.truncated
        successors = number_successors(expansion, self.found, steps + 1)
        sides = _Rows.of(true._replace(next_states=successors), ends), _Rows.of(model, ends)

        if (difference := self._first_difference(*sides)) is not None:
            s, action, successor = difference
            said = [self._describe(side, s, action, successor) for side in sides]
            self._refuse(
                states[s], numbers[s], steps[s], f"action {action} {said[0]}", f"it {said[1]}"
            )
        return true.next_states, successors

    def _compare_choices(
        self, true: Given, model: Given, states: Any, numbers: Any, steps: Any
    ) -> None:
        def describe(given: Given, s: int) -> str:
            actions = np.flatnonzero(given.mask[s]).tolist()
            return "the episode is over" if given.terminal[s] else f"the actions are {actions}"

        other_actions = (true.mask != model.mask).any(1) & ~true.terminal
        for s in np.flatnonzero((true.terminal != model.terminal) | other_actions).tolist():
            self._refuse(states[s], numbers[s], steps[s], describe(true, s), describe(model, s))

    def _first_difference(self, true: _Rows, model: _Rows) -> tuple[int, int, int] | None:
        """A state, an action and a successor whose chance or mean reward is not the same."""
        chances, rewards, successors = (
            np.concatenate(x, -1) for x in zip(true, model, strict=True)
        )
        shape = *chances.shape[:2], self.found.count + 1
        state, action = np.indices(chances.shape)[:2]
        cells = np.ravel_multi_index((state, action, successors - NOWHERE), shape)
        cells, cell = np.unique(cells.ravel(), return_inverse=True)
        signs = np.where(np.arange(chances.shape[-1]) < true.chances.shape[-1], 1, -1)

        def differs(terms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            gap = np.bincount(cell, (signs * terms).ravel())
            return abs(gap) > self.tolerance * np.bincount(cell, sizes.ravel())

        sizes = chances * np.maximum(abs(rewards), self.least_size)
        wrong = cells[differs(chances, chances) | differs(chances * rewards, sizes)]
        if not len(wrong):
            return None
        s, a, successor = map(int, np.unravel_index(wrong[0], shape))
        return s, a, successor + NOWHERE

    def _describe(self, rows: _Rows, s: int, action: int, successor: int) -> str:
        """A row's outcome with this successor, or its likeliest if it has none."""
        chances, rewards, successors = (x[s, action] for x in rows)
        if not chances[successors == successor].any():
            successor = successors[chances.argmax()]
        chances = np.where(successors == successor, chances, 0)
        then = "ends the episode"
        if successor != NOWHERE:
            then = f"leads to {self.simulator.describe(self.found.states[successor])}"
        chance = "" if np.isclose(chances.sum(), 1) else f" with chance {chances.sum():.6g}"
        return f"pays {chances @ rewards / chances.sum():.7g} and {then}{chance}"

    def _refuse(self, state: Any, number: int, step: int, true: str, model: str) -> None:
        describe = self.simulator.describe
        raise ValueError(
            f"identify leaves out something that matters. After {step} steps, in the state "
            f"{describe(state)}, {true}. That state counts as "
            f"{describe(self.found.states[number])}, found after {self.found.depths[number]} "
            f"steps, but there {model}. Have identify keep all that the step reads. If the "
            "difference is a time limit, pass that as the horizon"
        )


def check_identity(simulator: Simulator, found: Found, model: Given) -> None:
    """Refuse a model that is not true of the states which the search did not expand."""
    waiting = np.flatnonzero(found.twin_steps >= 0)
    if not len(waiting):  # The search then expanded every state that can be reached.
        return
    checker = _Checker(simulator, found, model)
    queued = found.twin_steps.copy()
    while len(waiting):
        numbers, waiting = np.split(waiting, [simulator.block_size(len(waiting))])
        _, successors = checker.compare(found.twins[numbers], numbers, found.twin_steps[numbers])
        # Expanding a twin can find a twin for a state that had none, and that one is tested too.
        successors = np.unique(successors[successors != NOWHERE])
        if len(new := successors[found.twin_steps[successors] > queued[successors]]):
            queued[new], waiting = found.twin_steps[new], np.concatenate([waiting, new])
    _roll_out(checker, min(found.horizon or ROLLOUT_STEPS, ROLLOUT_STEPS))


def _roll_out(checker: _Checker, length: int) -> None:
    """Walk from the starts, side by side, for `length` steps or until no walk can go on.

    Every action is compared in each state on the way, so a walk never needs to take a transition
    that ends. Short walks are repeated until they add up to `ROLLOUT_STEPS`.
    """
    found, rng = checker.found, np.random.default_rng(0)
    visits, steps_left = np.zeros(found.count), ROLLOUT_STEPS
    while steps_left > 0:
        numbers = rng.choice(found.starts, checker.simulator.block_size(1))
        states = found.states[numbers]
        for step in range(length):
            steps_left -= len(states)
            np.add.at(visits, numbers, 1)
            next_states, successors = checker.compare(states, numbers, np.full(len(states), step))
            successors = successors.reshape(len(states), -1)
            # The less often a next state has been visited, the likelier it is to be chosen.
            waits = rng.exponential(1 + visits[successors])
            chosen = np.where(successors == NOWHERE, np.inf, waits).argmin(1)
            alive = np.flatnonzero((successors != NOWHERE).any(1))
            if not len(alive):
                break
            at = alive, chosen[alive]
            numbers, states = successors[at], next_states.reshape(*successors.shape, -1)[at]
