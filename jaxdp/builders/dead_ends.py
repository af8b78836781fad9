"""`dead_ends=True`: a state with no action is built as a terminal one, and then marked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.arguments import check_switch
from jaxdp.builders.rows import Given, Grouping, find_allowed
from jaxdp.builders.steps import Function, Functions
from jaxdp.core.checks import Input, as_array, namespace, on_device
from jaxdp.models.barred import DeadEnds
from jaxdp.models.step import Space
from jaxdp.textbook.model import MDP


def mark(mdp: MDP, is_dead: Input) -> MDP:
    """The model in which these states are dead ends. None leaves it as it is."""
    if is_dead is None:
        return mdp
    return DeadEnds(mdp, *on_device((is_dead[None], as_array("terminal", mdp.terminal) & ~is_dead)))


def end_rows(dead_ends: bool, rows: Grouping, given: Given) -> tuple[Given, Input]:
    """If dead ends are allowed, the rows with those states as terminal, and which they are."""
    if not check_switch("dead_ends", dead_ends):
        return given, None
    is_dead = ~find_allowed(rows, given).any(-1) & ~given.terminal
    if given.rewards.ndim == given.mask.ndim:  # A terminal state may be asked to pay its reward.
        xp = namespace(is_dead, given.rewards)
        given = given._replace(rewards=xp.where(is_dead[:, None], 0, given.rewards))
    return given._replace(terminal=given.terminal | is_dead), is_dead


def end_functions(
    dead_ends: bool, functions: Functions, sizes: tuple[int, int], index: Any = int
) -> Functions:
    """If dead ends are allowed, the functions with those states as terminal.

    `sizes` is `(A, E)`, and `index` is the type in which the functions take actions and events.
    """
    if not check_switch("dead_ends", dead_ends):
        return functions
    return *functions[:2], functools.partial(_has_no_choice, functions, sizes, index)


def _has_no_choice(
    functions: Functions, sizes: tuple[int, int], index: Any, params: Any, state: Any
) -> Array:
    step, feasible, terminal = functions

    def is_allowed(action: Array) -> Array:
        chances, rewards = jax.vmap(lambda e: step(params, state, action, e)[:3:2])(events)
        is_barred = rewards == -np.inf
        is_barred = is_barred.all() | (is_barred & (chances > 0)).any()
        return ~is_barred & (feasible is None or jnp.asarray(feasible(params, state, action), bool))

    actions, events = (jnp.arange(size, dtype=index) for size in sizes)
    is_terminal = terminal is not None and jnp.asarray(terminal(params, state), bool)
    return ~jax.vmap(is_allowed)(actions).any() | is_terminal


def mark_ended(mdp: MDP, terminal: Function | None, params: Any, states: Any) -> MDP:
    """Mark the states that `end_functions` made terminal, and the user's `terminal` did not.

    `states` is their `Space`, or all of them stacked.
    """
    is_dead = as_array("terminal", mdp.terminal)
    if terminal is not None:
        if isinstance(states, Space):
            states = states.state(np.arange(states.count)).astype(int)
        ends = jax.vmap(functools.partial(terminal, on_device(params)))(states)
        is_dead = is_dead & ~as_array("terminal", ends, bool)
    return mark(mdp, is_dead)
