"""Checking and scaling rows of transitions: the one validator, which every constructor calls.

A row is the transitions of one state and action. Tables over rows are `[S, A]`, as callers give
them. How the entries are arranged is left to a `Grouping`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.cancellation import sum_rewards
from jaxdp.core.checks import Checks, Input, is_traced, keep_possible, namespace, sum_tolerance
from jaxdp.core.reductions import roundoff, top

_TWO_DIGITS = 0.005 + 1e-6
"""The most that a probability with two printed decimals is off."""


class Grouping(Protocol):
    """Which row each entry belongs to."""

    @property
    def length(self) -> Input:
        """How many entries each row has."""

    @property
    def depth(self) -> int:
        """The most terms in one sum of `total`."""

    def total(self, entries: Input) -> Input:
        """Each row's sum."""

    def tally(self, probabilities: Input) -> tuple[Input, Input]:
        """Each row's sum, NaN if an entry is negative, and how many of its entries are not 0."""

    def top(self, entries: np.ndarray) -> np.ndarray:
        """Each row's largest entry."""

    def spread(self, table: Input) -> Input:
        """A table over rows, as an array that broadcasts against the entries."""

    def row_of(self, *index: int) -> tuple[int, int]:
        """The state and action of an entry."""


class Padded(NamedTuple):
    """Entries `[S, A, K]`."""

    length: int

    @property
    def depth(self) -> int:
        return self.length

    def total(self, entries: Input) -> Input:
        return entries.sum(-1)

    def tally(self, probabilities: Input) -> tuple[Input, Input]:
        if is_traced(probabilities):
            return _tally_in_one_pass(probabilities)
        mass = np.where(probabilities.min(-1) >= 0, probabilities.sum(-1), np.nan)
        return mass, np.count_nonzero(probabilities, -1).astype(np.int32)

    def top(self, entries: np.ndarray) -> np.ndarray:
        return entries.max(-1)

    def spread(self, table: Input) -> Input:
        return table[..., None]

    def row_of(self, *index: int) -> tuple[int, int]:
        return index[0], index[1]


@jax.custom_jvp
def _tally_in_one_pass(probabilities: Array) -> tuple[Array, Array]:
    terms = jnp.where(probabilities >= 0, probabilities, jnp.nan), jnp.int32(probabilities != 0)
    zeros = tuple(np.zeros((), x.dtype) for x in terms)
    return lax.reduce(terms, zeros, _each_sum, (2,))


def _each_sum(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    # A trace holds this function, and would never equal another trace that held a fresh lambda.
    return a[0] + b[0], a[1] + b[1]


@_tally_in_one_pass.defjvp
def _tally_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    mass, count = _tally_in_one_pass(*primals)
    return (mass, count), (tangents[0].sum(-1), jax.custom_derivatives.zero_from_primal(count))


def by_number(state: int, action: int | None = None) -> str:
    """Name a state, or a row, in a message."""
    return f"state {state}" + ("" if action is None else f", action {action}")


class Wording(NamedTuple):
    """What the caller calls things, for messages."""

    probabilities: str = "probabilities"
    rewards: str = "rewards"
    next_states: str = "next_states"
    mask: str | None = "action_mask"
    """The argument that makes an action unavailable, if there is one."""
    describe: Callable[..., str] = by_number
    if_short: str = ""
    """Advice for a row that lacks more of 1 than rounding explains."""

    def from_state(self, first: int) -> "Wording":
        """The wording for a block of rows that begins with this state."""
        return self._replace(describe=lambda s, *action: self.describe(s + first, *action))


class Given(NamedTuple):
    """A model as the caller gave it. Whatever is not a table is one number for each entry."""

    probabilities: Input
    rewards: Input
    """Entries, or a table."""
    terminal: Input
    mask: Input
    next_states: Input = None
    done: Input = None


class Rows(NamedTuple):
    """Checked rows."""

    probabilities: Input
    """Entries, 0 where done or ignored. With its chance of ending, each row sums to 1."""
    successors: Input
    payoffs: Input
    """Each entry's reward, or None if they are known to be the same throughout every row."""
    done_probabilities: Input
    """The entries that are done, if the model has any and `payoffs` too."""
    rewards: Input
    """Expected rewards, `-inf` where unavailable."""
    ending: Input
    """The chance of ending, or None if only terminal states end."""
    terminal: Input
    nonzero: Input
    """How many entries of each row are not 0."""
    row_errors: Input
    """The rounding in each expected reward, or None if they were given."""


@np.errstate(invalid="ignore", over="ignore")  # Rows that are ignored may hold anything.
def check_rows(
    checks: Checks,
    rows: Grouping,
    given: Given,
    wording: Wording,
    *,
    num_states: int,
    pay_terminal: bool = False,
    may_end: bool = False,
    keep_payoffs: bool = False,
    keep_barred: bool = False,
) -> Rows:
    """Check rows, scale them to sum to 1, and average their rewards.

    Args:
        checks: collects the faults of traced input. Those of concrete input are raised.
        rows: how the entries are arranged.
        given: the entries and tables.
        wording: for messages.
        num_states: of the whole model, of which these rows may be a block.
        pay_terminal: whether a terminal state takes a last step, which pays its reward.
        may_end: whether a row may lack its chance of ending.
        keep_payoffs: whether to return the entries' rewards even if no row's differ.
        keep_barred: whether to keep a sound row that a reward of `-inf` bars. Under `vmap`, lanes
            that differ only in their rewards then share their transitions.
    """
    xp = namespace(*given)
    terminal, rewards = given.terminal, given.rewards
    is_by_entry = rewards.ndim != given.mask.ndim
    available = _available(checks, rows, given, wording, pay_terminal)
    used = available & ~terminal[:, None]
    is_paid = available if pay_terminal else used
    is_paid = rows.spread(is_paid) if is_by_entry else is_paid

    def reward_fault(*at: int) -> str:
        where = wording.describe(*(rows.row_of(*at) if is_by_entry else at))
        return f"{wording.rewards} must be finite or -inf, found {rewards[at]} at {where}"

    checks.require((rewards < np.inf) | ~is_paid, reward_fault)
    mass, nonzero = rows.tally(given.probabilities)
    is_whole = _check_sums(checks, rows, given.probabilities, mass, nonzero, used, wording, may_end)
    kept = given.mask & ~terminal[:, None] & is_whole if keep_barred else used
    scaled, ending, nonzero = _scale(rows, given.probabilities, mass, nonzero, kept, may_end)
    mean = xp.where(is_paid & xp.isfinite(rewards), rewards, 0)
    payoffs, error = None, np.zeros((), scaled.dtype)
    if is_by_entry:
        paid = mean
        mean, error, differ = _averaged(rows, scaled, paid, nonzero, ending)
        payoffs = paid if differ or keep_payoffs else None

    ended = None
    if given.done is not None:
        scaled, ended = xp.where(given.done, 0, scaled), xp.where(given.done, scaled, 0)
        ending = rows.total(ended)
    successors = None
    if given.next_states is not None:
        is_ignored = (scaled == 0) | ~rows.spread(used)
        exists = _exists(checks, rows, given.next_states, is_ignored, num_states, wording)
        exists = exists & rows.spread(kept)
        successors = namespace(exists).where(exists, given.next_states, 0).astype(np.int32)
    if ending is not None and keep_barred:
        ending = xp.where(used, ending, 0)
    if pay_terminal:
        surely = available.astype(scaled.dtype)
        ending = xp.where(terminal[:, None], surely, 0 if ending is None else ending)
        terminal = np.zeros(terminal.shape, bool)
    return Rows(
        probabilities=scaled,
        successors=successors,
        payoffs=payoffs,
        done_probabilities=None if payoffs is None else ended,
        rewards=xp.where(available, mean, -np.inf),
        ending=ending,
        terminal=terminal.copy(),
        nonzero=nonzero,
        row_errors=error if np.ndim(error) else None,
    )


def find_allowed(rows: Grouping, given: Given) -> Input:
    """The rows that neither the mask nor a reward of `-inf` rules out."""
    barred, mask = given.rewards == -np.inf, given.mask
    if barred.ndim != mask.ndim:
        if is_traced(barred) or barred.any():
            # One transition that can happen bars its row, and so do all that cannot, together.
            weight = namespace(*given).where(given.probabilities > 0, np.inf, np.float32(1))
            count = rows.total(namespace(barred, weight).where(barred, weight, 0))
            barred = (count > 0) & (count >= namespace(count).float32(rows.length))
        else:
            barred = np.False_
    return mask & ~barred


def _available(
    checks: Checks, rows: Grouping, given: Given, wording: Wording, pay_terminal: bool
) -> Input:
    """Where an action may be taken. A terminal state with no action keeps them all."""
    mask, terminal = given.mask, given.terminal
    if pay_terminal:  # Its reward counts, so -inf there is no mere placeholder.
        mask = mask | (terminal & ~mask.any(-1))[:, None]
    available = find_allowed(rows, given._replace(mask=mask))
    has_action = top(available.T) if is_traced(available) else available.any(-1)
    causes = "rewards of -inf" if wording.mask is None else f"{wording.mask} or rewards of -inf"
    checks.require(
        has_action if pay_terminal else has_action | terminal,
        lambda s: (
            f"{wording.describe(s)} has no available action: {causes} rule out all of them. "
            "Allow one. If the state is to be avoided, "
            + (
                "give that action a very low reward"
                if wording.mask is None or terminal[s]
                else "pass dead_ends=True, which makes it worth -inf"
            )
        ),
    )
    return available | ~has_action[:, None]


def _check_sums(
    checks: Checks,
    rows: Grouping,
    probabilities: Input,
    mass: Input,
    nonzero: Input,
    used: Input,
    wording: Wording,
    may_end: bool,
) -> Input:
    """Which rows are distributions, or with `may_end` parts of one. The used ones must be."""
    fixed = _without_slope(mass)
    if not is_traced(fixed) and not np.isfinite(fixed).all():
        checks.require(
            ((probabilities >= 0) & (probabilities < np.inf)) | ~rows.spread(used),
            lambda *at: (
                f"{wording.probabilities} must be finite and not negative, found "
                f"{_without_slope(probabilities)[at]} at {wording.describe(*rows.row_of(*at))}"
            ),
        )

    def sum_fault(s: int, a: int) -> str:
        fault = f"{wording.probabilities} at {wording.describe(s, a)} sum to {fixed[s, a]:.7g}, "
        fault += "more than 1" if may_end else "not 1"
        if mass[s, a] == 0 and wording.mask is not None:
            fault += (
                f". Use {wording.mask} for an unavailable action, and terminal for an end state"
            )
        terms = np.broadcast_to(nonzero, mass.shape)[s, a]
        if abs(fixed[s, a] - 1) <= _TWO_DIGITS * min(terms, 10):
            return f"{fault}. If that is rounding, divide each row by its sum"
        return fault + (wording.if_short if mass[s, a] < 1 else "")

    is_whole = (fixed - 1 if may_end else abs(fixed - 1)) <= sum_tolerance(rows.length)
    checks.require(is_whole | ~used, sum_fault)
    return is_whole


def _scale(
    rows: Grouping, probabilities: Input, mass: Input, nonzero: Input, kept: Input, may_end: bool
) -> tuple[Input, Input, Input]:
    """The probabilities, scaled; the chance of ending, if `may_end`; and the counts of entries."""
    xp = namespace(probabilities, kept)
    mass, nonzero = xp.where(kept, mass, 1), xp.where(kept, nonzero, 0)
    fixed = _without_slope(mass)
    # A row that misses 1 by 1e-6 would otherwise leak 1% of the value at gamma 0.9999.
    divisor, ending = xp.where(mass > 0, mass, 1), None
    if may_end:
        # Each term may have been rounded when it was scaled, and is again when it is added.
        is_short = 1 - mass > (2 * nonzero + 2).astype(mass.dtype) * roundoff(mass)
        # A full row has the derivative of one that is about to lose some of its mass.
        divisor, ending = xp.where(is_short, 1, fixed), xp.where(is_short, 1, fixed) - mass
    scaled = xp.where(rows.spread(kept), probabilities, 0)
    return keep_possible(scaled, scaled / rows.spread(divisor)), ending, nonzero


def _without_slope(x: Input) -> Input:
    """The same numbers. Under `grad` alone they are concrete, so that a fault can be named."""
    return lax.stop_gradient(x) if is_traced(x) else x


def _averaged(
    rows: Grouping, scaled: Input, paid: Input, nonzero: Input, ending: Input
) -> tuple[Input, Input, bool]:
    """Each row's expected reward, a bound on its rounding, and whether any row's may differ."""
    terms = scaled * paid
    length = namespace(nonzero).minimum(nonzero, rows.depth).astype(scaled.dtype)
    mean, error = sum_rewards(terms, rows.total, rows.spread, length)
    if is_traced(mean):
        return mean, error, True
    can_happen = scaled > 0
    most = rows.top(np.where(can_happen, paid, -np.inf))
    is_level = most == -rows.top(np.where(can_happen, -paid, -np.inf))
    if ending is not None:  # What a row lacks pays nothing.
        is_level &= (ending == 0) | (most == 0)
    # Where a sample pays the expected reward, that must be the very number that was given.
    return np.where(is_level, most, mean), error, bool((~is_level & (nonzero > 0)).any())


def _exists(
    checks: Checks,
    rows: Grouping,
    next_states: Input,
    is_ignored: Input,
    num_states: int,
    wording: Wording,
) -> Input:
    """Which next states are states. One that cannot be reached may be anything."""
    exists = (next_states >= 0) & (next_states < num_states)
    if jnp.issubdtype(next_states.dtype, jnp.floating):
        exists &= next_states == next_states.round()
    if is_traced(exists) or not exists.all():
        checks.require(
            exists | is_ignored,
            lambda *at: (
                f"{wording.next_states} must be whole numbers from 0 to {num_states - 1}, "
                f"found {next_states[at]} at {wording.describe(*rows.row_of(*at))}"
            ),
        )
    return exists


def table_fields(rows: Rows) -> dict[str, Any]:
    """The fields of a `Table` that come from its rows, action-major."""
    errors = rows.row_errors
    if errors is not None and not is_traced(errors) and not errors.any():
        errors = None
    return {
        "terminal": rows.terminal,
        "rewards": rows.rewards.T,
        "reward_error": np.zeros((), rows.rewards.dtype) if errors is None else errors.max(),
        "row_errors": None if errors is None else errors.T,
        "done": None if rows.ending is None else rows.ending.T,
    }
