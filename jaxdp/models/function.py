"""A model given as a function of state, action and random event."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    check_count,
    check_size,
    is_traced,
    on_device,
    precision,
)
from jaxdp.core.reductions import pick
from jaxdp.models.base import MDP, STATIC, Table, model
from jaxdp.models.rule import Rule, Step
from jaxdp.models.sparse import SparseMDP, gather
from jaxdp.models.survey import explain, survey, table_length

TABLE_ENTRIES = 2**25
"""Up to this many transitions are stored by default: 400 MB in float64."""


@model
class FunctionMDP(Table):
    """See `function_mdp`. It stores expected rewards, and computes transitions as it needs them."""

    params: Any
    actions: Array | None
    """`[1, S]`, each state's only action if the model follows a policy."""
    rule: Rule = dataclasses.field(metadata=STATIC)

    @property
    def row_length(self) -> int:
        return self.rule.num_events

    def _rows(self, numbers: Array) -> tuple[Array, Array]:
        """Successors and scaled probabilities, `[n, A, E]`."""
        every = self.rule.all_actions(numbers)
        actions = every if self.actions is None else self.actions[:, numbers].T
        used = (self.rewards[:, numbers] > -jnp.inf).T & ~self.terminal[numbers][:, None]
        chances, successors, _ = self.rule.rows(self.params, numbers, actions, used)
        chances = jnp.where(used[..., None], chances.astype(self.dtype), 0)
        mass = chances.sum(-1, keepdims=True)
        return jnp.maximum(successors, 0), chances / jnp.where(mass > 0, mass, 1)

    def _over_states(self, rows: Callable[[Any, Array, Array], Array], value: Array) -> Array:
        """`rows(model, value, numbers)` over all states. A sharded model runs it in parts."""
        return self.rule.in_blocks(functools.partial(rows, self, value), self.num_actions)

    def _reduce(self, value: Array, over_events: Callable[[Array, Array, Array], Array]) -> Array:
        def rows(mdp: FunctionMDP, value: Array, numbers: Array) -> Array:
            successors, chances = mdp._rows(numbers)
            return over_events(chances, gather(value, successors), value[numbers][:, None, None]).T

        return self._over_states(rows, value)

    def expect(self, value: Array) -> Array:
        return self._reduce(value, lambda p, there, _: (p * there).sum(-1))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._reduce(value, lambda p, there, here: (p * through(there - here)).sum(-1))

    def largest(self, value: Array) -> Array:
        return self._reduce(value, lambda p, there, _: jnp.where(p > 0, there, -jnp.inf).max(-1))

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self._rows(state.astype(jnp.int32)[None])
        return successors[0], chances[0]

    def tabulated(self) -> SparseMDP:
        """The same model with its transitions stored."""
        successors, chances = self.rule.in_blocks(
            lambda numbers: [x.T for x in self._rows(numbers)], self.num_actions
        )
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Table)}
        return SparseMDP(**shared, successors=successors, probabilities=chances)

    def restrict(self, action: Array) -> MDP:
        if self.actions is not None:
            return self
        return dataclasses.replace(
            self, actions=action[None], rewards=pick(self.rewards, action)[None]
        )


def function_mdp(
    step: Step,
    params: Any = None,
    *,
    states: int | Sequence[int],
    num_actions: int,
    num_events: int,
    feasible: Callable[[Any, Array, Array], Input] | None = None,
    terminal: Callable[[Any, Array], Input] | None = None,
    start: Input = None,
    tabulate: bool | None = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from a JAX function, the way inventory and queueing problems are written.

    Args:
        step: `step(params, state, action, event) -> (probability, next_state, reward)` for one
            transition. The next state of an event with probability 0 is ignored.
        params: a pytree of numbers. Put here whatever is swept or differentiated.
        states: a count, or a shape: then a state is an integer vector, numbered in C order.
        num_actions: actions run from 0.
        num_events: events run from 0.
        feasible: `feasible(params, state, action)`, whether an action is available.
        terminal: `terminal(params, state)`, whether a state is worth exactly 0.
        start: a distribution `[S]` or one state's number; by default state 0.
        tabulate: whether to store all transitions, which is faster. By default they are stored if
            there are at most 2^25. Otherwise each sweep computes them again, a block at a time.
        max_states: larger models are refused.

    >>> def walk(heads, state, action, event):
    ...     chance = jnp.where(event == 1, heads, 1 - heads)
    ...     return chance, jnp.clip(state + 2 * event - 1, 0, 9), state == 9
    >>> jaxdp.function_mdp(walk, 0.6, states=10, num_actions=1, num_events=2)
    SparseMDP(10 states, 1 actions, up to 2 successors, float64)
    """
    if is_traced(states):
        check_count("states", states)
    sizes = tuple(check_count("states", size) for size in np.ravel(states).tolist())
    space = sizes if np.ndim(states) else sizes[0]
    num_actions = check_count("num_actions", num_actions)
    num_events = check_count("num_events", num_events)
    rule = Rule(step, feasible, terminal, space, num_actions, num_events)
    check_size(rule.num_states, max_states)
    if tabulate is None:
        tabulate = rule.num_transitions <= TABLE_ENTRIES
    zero = np.int32(0)
    chance, _, reward = jax.eval_shape(rule.outcome, params, zero, zero, zero)
    dtype = precision(params, otherwise=precision(chance, reward))

    checks = Checks()
    start = checks.start(start, rule.num_states, dtype)
    length = table_length(rule, params, dtype) if tabulate else 0
    lists, is_terminal, passed = survey(rule, params, dtype, length)
    if is_traced(passed):
        checks.require(passed, str)
    elif not (passed := np.asarray(passed)).all():
        explain(rule, params, dtype, int(passed.argmin()))
    shared = {"start": start, "terminal": is_terminal, "valid": checks.valid}
    if tabulate:
        return on_device(SparseMDP(**shared, **lists._asdict()))
    table = {"rewards": lists.rewards, "reward_error": lists.reward_error, "done": None}
    return on_device(FunctionMDP(**shared, **table, params=params, actions=None, rule=rule))
