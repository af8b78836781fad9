"""The first stage of a staged model: an action pays a reward and leads to an afterstate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input, namespace
from jaxdp.core.reductions import pick
from jaxdp.models.base import STATIC, model
from jaxdp.models.rule import Rule, size_of


@model
class Moves:
    """A decision as tables, `[A, S]`."""

    paid: Input
    """`-inf` where the action is unavailable."""
    after: Input
    """One past the last afterstate where the action is unavailable or the state is terminal."""

    saved_as = "decision"

    @property
    def num_actions(self) -> int:
        return self.paid.shape[-2]

    def moves(self) -> "Moves":
        """The whole tables."""
        return self

    def block(self, begin: Array | int, size: int) -> "Moves":
        """Those of a run of states."""
        return jax.tree.map(lambda table: lax.dynamic_slice_in_dim(table, begin, size, 1), self)

    def restrict(self, action: Array) -> "Moves":
        """Those of one action in each state."""
        return jax.tree.map(lambda table: pick(table, action)[None], self)


class Returned(NamedTuple):
    """What the user's functions say of some states and actions."""

    afterstate: Input
    reward: Input
    allowed: Input
    terminal: Input

    @property
    def available(self) -> Input:
        """`[A, n]`, before terminal states with no action are given them all."""
        return self.allowed & (self.reward != -np.inf)

    @property
    def used(self) -> Input:
        """`[A, n]`, the pairs whose results count."""
        return self.available & ~self.terminal[None]

    def moves(self, rule: Rule) -> Moves:
        """As tables. The afterstate is -1 where it does not exist."""
        xp, available = namespace(*self), self.available
        if rule.terminal is not None:
            available = available | (self.terminal & ~available.any(0))[None]
        paid = xp.where(available, xp.where(self.terminal[None], 0, self.reward), -np.inf)
        return Moves(paid, xp.where(self.used, rule.number(self.afterstate), size_of(rule.targets)))


def _returned(dtype: np.dtype, rule: Rule, states: Array, actions: Array) -> Returned:
    """The results for states `[n]` or `[A, n]` by number, and actions `[A, 1]` or `[A, n]`."""

    def each(function: Any) -> Any:
        def one(number: Array, action: Array) -> Any:
            return function(None, rule.state(number), action)

        def row(numbers: Array, actions: Array) -> Any:
            is_shared = len(actions) == 1
            return jax.vmap(one, (0, None if is_shared else 0))(
                numbers, actions[0] if is_shared else actions
            )

        return jax.vmap(row, (0 if states.ndim == 2 else None, 0))(states, actions)

    afterstate, reward = each(rule.step)
    allowed = jnp.ones(reward.shape, bool) if rule.feasible is None else each(rule.feasible) != 0
    terminal = jnp.zeros(reward.shape[1:], bool)
    if rule.terminal is not None and states.ndim == 1:
        ends = rule.terminal
        terminal = jax.vmap(lambda number: ends(None, rule.state(number)))(states) != 0
    return Returned(jnp.asarray(afterstate), reward.astype(dtype), allowed, terminal)


returned = jax.custom_jvp(_returned, nondiff_argnums=(0,))


@returned.defjvp
def _slope(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Returned, Returned]:
    """A pair that is not used takes the slope of one that is, since its own may be NaN."""
    rule, states, actions = primals
    results = returned(dtype, *primals)
    used = results.used
    spread = (jnp.broadcast_to(x, used.shape) for x in (states, actions))
    pairs = [jnp.where(used, x, x.ravel()[used.argmax()]) for x in spread]
    slope = jax.jvp(lambda rule: _returned(dtype, rule, *pairs).reward, (rule,), tangents[:1])[1]
    still = jax.tree.map(jax.custom_derivatives.zero_from_primal, results)
    return results, still._replace(reward=slope)


@model
class ComputedMoves:
    """A decision that is too large to store. It has the methods of `Moves`."""

    rule: Rule
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    @property
    def num_actions(self) -> int:
        return self.rule.num_actions

    def returned(self, begin: Array | int, size: int, actions: Array | None = None) -> Returned:
        """The unchecked results for a run of states, by default under every action."""
        numbers = functools.partial(jnp.arange, dtype=jnp.int32)
        actions = numbers(self.num_actions)[:, None] if actions is None else actions
        return returned(self.dtype, self.rule, begin + numbers(size), actions)

    def moves(self) -> Moves:
        return self.block(0, self.rule.num_states)

    def block(self, begin: Array | int, size: int, actions: Array | None = None) -> Moves:
        return self.returned(begin, size, actions).moves(self.rule)

    def restrict(self, action: Array) -> Moves:
        return self.block(0, self.rule.num_states, action[None].astype(jnp.int32))
