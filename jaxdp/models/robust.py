"""Models whose transitions are known only to lie in a set: another rule over next states.

Nature picks each row from its own set, after seeing the values, so the mean becomes

    q(s, a) = min over p in P(s, a) of sum_k p_k (r_k + gamma v(s_k)),

or the maximum if the model is optimistic (Iyengar, 2005; Nilim and El Ghaoui, 2005). That is still
monotone, and moved by a constant as the value is, which is all that the error bounds need. For
both kinds of set, the best p comes from sharing out a budget of mass in the order of the outcomes.
"""

import abc
import dataclasses
import itertools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.cancellation import mean_reward
from jaxdp.core.control import repeat
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import UNROLL, first, gather, pick, roundoff, top, total
from jaxdp.models import capabilities
from jaxdp.models.base import Table
from jaxdp.models.sparse import SparseMDP
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import Chain, Solved, System
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum, NextStateRule

BLOCK_ENTRIES, _FEWEST_STATES = 32_000, 64
"""A backup ranks about this many outcomes at a time, so that they stay in the cache, but those of
at least so many states. The size is no power of two, whose rows would compete for cache lines."""
_MOST_ANSWERS = 100
"""Nature's policy iteration takes a handful of steps. If it is cut short, the bound says so."""
PAIRWISE = 512
"""Up to this many outcomes, comparing all pairs in vector instructions is faster than sorting
each row."""


def refuse(what: str = "This function") -> NoReturn:
    """Say that something needs fixed transitions."""
    raise ValueError(
        f"{what} does not support risk-sensitive, robust and interval models, whose transitions "
        "depend on the value. jaxdp.worst_case(mdp, value, gamma) gives an ordinary model"
    )


@dataclasses.dataclass(frozen=True)
class Nature(NextStateRule):
    """The rule of a model whose probabilities are chosen after the values are seen.

    Such a model has `at`, which gives the probabilities that are chosen at a value, and
    `choice_error`, which bounds the effect of rounding on that choice.
    """

    def linearise(self, mdp: Any, value: Array, gamma: Array) -> MDP:
        return mdp.at(value, gamma)

    def rounding(self, mdp: Any, value: Array, gamma: Array) -> Array:
        return mdp.choice_error(value, gamma)

    def mix(self, chain: Any) -> MDP:
        return RobustChain(chain.mdp, chain.policy)

    def look_ahead(self, chain: MDP, value: Array, gamma: Array) -> Array:
        return chain.q(value, gamma)[0] - chain.rewards[0]

    def evaluate(
        self, bellman: Bellman, system: System, guess: Array, enough: Array | float
    ) -> Solved:
        """A fixed policy's value, by policy iteration over nature's choices.

        The agent's policy waits until nature has settled, since changing both at once can cycle.
        """
        chain = dataclasses.replace(bellman, mdp=system.chain, rule=Maximum())
        bonus, only = system.rewards - system.chain.rewards[0], jnp.zeros(len(guess), jnp.int32)

        def answer(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            value, sweeps, active = state
            fixed = dataclasses.replace(chain.linearise(value), active=active)
            linear = System(fixed.mdp, chain.discount, fixed.mdp.rewards[0] + bonus)
            solved = fixed.solve(linear, value, enough)
            new = jnp.where(active, jnp.where(fixed.mdp.terminal, 0, solved.x), value)
            left, residual = linear.residual(new), chain.advantages(new)[0] + bonus
            noise = 2 * chain.uncertainty(only, new, left) + enough + chain.rounding(new)[0]
            return new, sweeps + solved.sweeps + 1, active & (abs(residual - left) > noise).any()

        start = guess, jnp.int32(0), jnp.asarray(bellman.active)
        value, sweeps, changes = repeat(
            lambda n, state: state[2] & (n < _MOST_ANSWERS), answer, start
        )
        return Solved(value, ~changes, sweeps)

    def require_mean(self, what: str) -> None:
        refuse(what)


def drop_last_bit(product: Array) -> Array:
    """A product without its last bit, which no compiler can merge with the sum that follows.

    XLA may compute a key again for each use, with a fused multiply-add in only some of them. Two
    outcomes that nearly tie would then be ranked both ways, and their row would not sum to 1.
    """
    kind = jnp.finfo(product.dtype)
    return lax.reduce_precision(product, kind.nexp, kind.nmant - 1)


def _sum_ahead(keys: Array, widths: Array) -> Array:
    """`[K, A, S]`, the total width of the outcomes with lower keys. Ties go by place."""
    if len(keys) <= UNROLL:
        ahead = [jnp.zeros_like(x) for x in widths]
        for j, k in itertools.combinations(range(len(keys)), 2):
            is_before = keys[j] <= keys[k]
            ahead[k] += jnp.where(is_before, widths[j], 0)
            ahead[j] += jnp.where(is_before, 0, widths[k])
        return jnp.stack(ahead)
    if len(keys) <= PAIRWISE and keys.shape == widths.shape:
        places = lax.broadcasted_iota(jnp.int32, keys.shape, 0)

        def add(j: int | Array, ahead: Array) -> Array:
            is_before = jnp.where(j < places, keys[j][None] <= keys, keys[j][None] < keys)
            return ahead + jnp.where(is_before, widths[j][None], 0)

        return lax.fori_loop(0, len(keys), add, jnp.zeros_like(widths), unroll=UNROLL)
    order = jnp.argsort(keys, axis=0)
    sums = jnp.cumsum(jnp.take_along_axis(widths, order[:-1], 0), 0)
    return jnp.take_along_axis(jnp.pad(sums, ((1, 0), (0, 0), (0, 0))), jnp.argsort(order, 0), 0)


def _share(keys: Array, widths: Array, budget: Array) -> Array:
    """A budget `[A, S]` shared out from the lowest key up, to each outcome at most its width."""
    left = budget[None] - _sum_ahead(keys, widths)
    return jnp.where(left < 0, 0, jnp.where(left < widths, left, widths))


def _move_shares(keys: Array, widths: Array, budget: Array, widen: Array, add: Array) -> Array:
    """How the shares move as the widths and the budget do.

    A full outcome follows its width, and the first outcome with room takes the rest.
    """
    left = budget[None] - _sum_ahead(lax.stop_gradient(keys), widths)
    is_full = (left > 0) & (left >= widths)
    has_room, following = ~is_full & (widths > 0), jnp.where(is_full, widen, 0)
    rest = (add - total(following))[None]
    return jnp.where(has_room & _is_lowest(keys, has_room), rest, following)


_share_in_ball = jax.custom_jvp(_share)
_share_in_ball.defjvp(lambda x, moved: (_share_in_ball(*x), _move_shares(*x, *moved[1:])))


@jax.custom_jvp
def _share_in_intervals(keys: Array, widths: Array, budget: Array, lower: Array) -> Array:
    return _share(keys, widths, budget)


@_share_in_intervals.defjvp
def _widen_alike(primals: tuple[Array, ...], moved: tuple[Array, ...]) -> tuple[Array, Array]:
    """At widths of 0 the shares have a kink. This is the side where all bounds widen alike."""
    (keys, widths, budget, lower), (_, widen, add, _) = lax.stop_gradient(primals), moved
    is_possible, step = lower + widths > 0, 4 * roundoff(lower)
    down = jnp.minimum(lower, step)
    nearby = widths + down + jnp.where(is_possible, step, 0), budget + total(down)
    # Outcomes that cannot happen may be padding, which stays closed, or may open with the rest.
    # To get both right, the part of the movement in which they open is shared out by itself.
    falls, is_closed = (x.astype(lower.dtype) for x in (lower > 0, ~is_possible))
    opening = total(is_closed * widen) / jnp.maximum(total(is_closed), 1)
    opening = jnp.where(total(widths) == 0, opening, 0)
    widen, add = widen - opening[None] * (1 + falls), add - opening * total(falls)
    opened = opening[None] * _share(keys, 1 + falls, total(falls))
    return _share_in_intervals(*primals), _move_shares(keys, *nearby, widen, add) + opened


def _is_lowest(keys: Array, among: Array) -> Array:
    """`[K, A, S]`, true for the first outcome with the lowest key among those that are flagged."""
    liking = jnp.where(among, -lax.stop_gradient(keys), -jnp.inf)
    place = first(liking == top(liking)[None])
    return lax.broadcasted_iota(jnp.int32, liking.shape, 0) == place[None]


@model
class RobustMDP(Table):
    """A model whose rows list K outcomes each, for nature to weigh.

    `rewards` holds the expected rewards under nature's choice at a value of 0. `done` is 1 for a
    row that may end the episode.
    """

    successors: Array
    """`[K, A, S]`, or `[K, 1, 1]` if all rows have the same. The end of an episode is state S."""
    payoffs: Array | None
    """`[K, A, S]`, if rewards may differ within a row."""
    other_rewards: Array
    """The expected rewards under the opposite choice: the best, if the model takes the worst."""
    most_possible: Array
    """The most outcomes that can happen in one row."""
    optimistic: bool = dataclasses.field(metadata=STATIC)

    next_state_rule = Nature()

    @property
    @abc.abstractmethod
    def possible(self) -> Array:
        """`[K, A, S]`, the outcomes that nature can give some mass."""

    @abc.abstractmethod
    def lowest(self, keys: Array) -> Array:
        """The probabilities `[K, A, S]` under which the mean of the keys is lowest."""

    def lowest_mean(self, keys: Array) -> Array:
        """That mean, `[A, S]`."""
        return total(self.lowest(keys) * keys)

    def targets(self, keys: Array) -> Array:
        """The successors. A spare outcome leads to the state with the lowest of the keys `[S]`."""
        return self.successors

    @property
    def row_length(self) -> int:
        return self.successors.shape[-3]

    @property
    def relative_error(self) -> Array:
        # The budget and the sum ahead of an outcome are off by n + 2 roundings together, which
        # misplaces at most four times that mass. The mean adds 2 n + 8, and the ranking 12.
        return (6 * self.most_possible + 28).astype(self.dtype) * roundoff(self.start)

    def _lookup(self, value: Array) -> tuple[Array, Array]:
        """The successors, and the values that they index."""
        padded = value if self.done is None else jnp.pad(value, (0, 1))
        return self.targets(self._sign * value), padded

    def _there(self, value: Array) -> tuple[Array, Array]:
        """The successors, and their values."""
        successors, padded = self._lookup(value)
        return successors, gather(padded, successors)

    @property
    def _sign(self) -> int:
        return -1 if self.optimistic else 1

    def _q(self, there: Array, gamma: Array) -> Array:
        sign = self._sign
        if self.payoffs is None:
            return self.rewards + gamma * sign * self.lowest_mean(sign * there)
        worth = self.payoffs + drop_last_bit(gamma * there)
        return jnp.where(self.available, sign * self.lowest_mean(sign * worth), -jnp.inf)

    def q(self, value: Array, gamma: Array) -> Array:
        successors, padded = self._lookup(value)
        size = max(BLOCK_ENTRIES * self.num_states // capabilities.work(self), _FEWEST_STATES)
        if successors.shape[-1] <= size:
            return self._q(gather(padded, successors), gamma)
        whole = dataclasses.replace(self, successors=successors)

        def add_block(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def cut(x: Array) -> Array:  # The last block is moved back to fit.
                return lax.dynamic_slice_in_dim(x, i * size, size, -1) if x.ndim > 1 else x

            def look_up(k: Array, there: Array) -> Array:
                return lax.dynamic_update_index_in_dim(
                    there, gather(padded, cut(successors[k])), k, 0
                )

            # A loop stops XLA from repeating the gathers. All blocks share its buffer.
            there = lax.fori_loop(0, len(successors), look_up, carry[1])
            q = jax.tree.map(cut, whole)._q(there, gamma)
            return lax.dynamic_update_slice_in_dim(carry[0], q, i * size, 1), there

        start = self.rewards, jnp.zeros((*successors.shape[:-1], size), value.dtype)
        return lax.fori_loop(0, -(-self.num_states // size), add_block, start)[0]

    def at(self, value: Array, gamma: Array) -> MDP:
        (successors, keys), rewards = self._there(value), self.rewards
        if self.payoffs is not None:  # Differences keep the digits that tell the outcomes apart.
            keys = self.payoffs + drop_last_bit(gamma * (keys - value[None, None]))
        chances = self.lowest(self._sign * keys)
        errors = None
        if self.payoffs is not None:
            mean = total(chances * self.payoffs)
            rewards = jnp.where(self.available, mean, -jnp.inf)
            errors = mean_reward(mean, total(chances * abs(self.payoffs)))[1]
        return self.fixed(successors, chances, rewards, errors)

    def fixed(
        self, successors: Array, chances: Array, rewards: Array, errors: Array | None = None
    ) -> MDP:
        """The ordinary model with these outcomes, expected rewards and errors in those."""
        is_done = jnp.broadcast_to(successors == self.num_states, chances.shape)
        ended = None if self.done is None else jnp.where(is_done, chances, 0)
        return SparseMDP(
            start=self.start,
            terminal=self.terminal,
            rewards=rewards,
            reward_error=self.reward_error if errors is None else errors.max(),
            row_errors=errors,
            valid=self.valid,
            done=None if ended is None else total(ended),
            successors=jnp.where(is_done, 0, successors),
            probabilities=jnp.where(is_done, 0, chances),
            payoffs=self.payoffs,
            done_probabilities=None if self.payoffs is None else ended,
        )

    def choice_error(self, value: Array, gamma: Array) -> Array:
        sizes = gamma * abs(self._there(value)[1] - value[None, None])
        sizes = sizes if self.payoffs is None else sizes + abs(self.payoffs)
        return self.relative_error * top(jnp.where(self.possible, sizes, 0))

    def reward_bounds(self) -> tuple[Array, Array]:
        """`[A, S]`, the least and the most that nature can make each expected reward."""
        return (self.rewards, self.other_rewards)[:: self._sign]  # type: ignore[return-value]

    def reward_range(self) -> tuple[Array, Array]:
        least, most = self.reward_bounds()
        return -top(jnp.where(self.available, -least, -jnp.inf)), top(most)

    def restrict(self, action: Array) -> MDP:
        def taken(table: Any) -> Any:
            if table is None or jnp.ndim(table) < 2 or table.shape[-2] == 1:
                return table
            picked = pick(jnp.moveaxis(table, -2, 0), action[(None,) * (table.ndim - 2)])
            return picked[..., None, :]

        return jax.tree.map(taken, self)

    stores_policies = True

    def expect(self, value: Array) -> Array:
        refuse()

    def drift_at(self, state: Array, value: Array) -> Array:
        refuse("Gauss-Seidel")

    def outcomes_of(self, state: Array) -> NoReturn:
        refuse("Sampling")

    def stored(self) -> MDP:
        refuse("Saving")


@model
class BallMDP(RobustMDP):
    """See `robust_mdp`. Mass moves from the outcomes that nature likes least to its favourite."""

    probabilities: Array
    movable: Array
    """`[A, S]`, the mass that may move. It is half the radius, since a move changes two entries."""
    opens: bool = dataclasses.field(metadata=STATIC)
    """Whether the last outcome is a spare one, which leads to any state that nature likes."""

    def _is_spare(self) -> Array:
        places = lax.broadcasted_iota(jnp.int32, (self.row_length, 1, 1), 0)
        return self.opens & (places == self.row_length - 1)

    @property
    def possible(self) -> Array:
        return (self.probabilities > 0) | self._is_spare()

    def targets(self, keys: Array) -> Array:
        if not self.opens:
            return self.successors
        return jnp.where(self._is_spare(), lax.argmin(keys, 0, jnp.int32), self.successors)

    def _take_from_best(self, keys: Array) -> Array:
        return self.probabilities - _share_in_ball(-keys, self.probabilities, self.movable)

    def lowest(self, keys: Array) -> Array:
        is_favourite = _is_lowest(keys, self.possible)
        return self._take_from_best(keys) + jnp.where(is_favourite, self.movable[None], 0)

    def lowest_mean(self, keys: Array) -> Array:
        least = -top(jnp.where(self.possible, -keys, -jnp.inf))
        least = jnp.where(least < jnp.inf, least, 0)  # A row that is not used has no outcome.
        return total(self._take_from_best(keys) * keys) + self.movable * least


@model
class IntervalMDP(RobustMDP):
    """See `interval_mdp`. What the lower bounds leave of 1 goes to nature's favourites first."""

    lower: Array
    widths: Array
    budget: Array

    @property
    def possible(self) -> Array:
        return self.lower + self.widths > 0

    def lowest(self, keys: Array) -> Array:
        return self.lower + _share_in_intervals(keys, self.widths, self.budget, self.lower)


@model
class RobustChain(Chain):
    """A robust model under a random policy. Nature answers each action by itself."""

    mdp: RobustMDP

    next_state_rule = Nature()

    def _mean(self, table: Array) -> Array:
        return self._mix(jnp.where(self.mdp.available, table, 0))

    def q(self, value: Array, gamma: Array) -> Array:
        return self._mean(self.mdp.q(value, gamma))

    def at(self, value: Array, gamma: Array) -> MDP:
        return Chain(self.mdp.at(value, gamma), self.policy)

    def choice_error(self, value: Array, gamma: Array) -> Array:
        return self._mix(self.mdp.choice_error(value, gamma))

    def reward_range(self) -> tuple[Array, Array]:
        least, most = self.mdp.reward_bounds()
        return self._mean(least)[0], self._mean(most)[0]
