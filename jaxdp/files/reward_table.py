"""Rewards from a table of their own: by state, by state and action, or by transition."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdp.files.cells import Cells
from jaxdp.files.labels import Names
from jaxdp.models.transitions import Transitions


class RewardTable(NamedTuple):
    """A table of rewards."""

    cells: Cells
    paid: np.ndarray
    pay_terminal: bool | None


def add_rewards(
    entries: Transitions, listed: list[np.ndarray], rewards: RewardTable, names: Names
) -> Transitions:
    """The transitions with their rewards. No reward in the second table is dropped silently."""
    paid, keys = rewards.paid, entries[: len(listed)]
    reward, unused = _look_up(listed, paid, keys, names.describe)
    entries = entries._replace(reward=reward)
    is_known = np.isin(listed[0], np.r_[entries.state, entries.next_state])
    # A reward that no transition pays is lost. One of -inf may only bar an action that has no rows.
    is_lost = unused & (paid != 0) & ((paid != -np.inf) | (len(listed) == 1))
    if len(listed) > 1:
        is_known &= np.isin(listed[1], entries.action)
    for row in np.flatnonzero(~is_known | is_lost & (len(listed) > 1))[:1]:
        raise ValueError(
            f"the table of rewards has a row for {names.describe(*(x[row] for x in listed))}, "
            "but the table of transitions has none"
        )
    if not is_lost.any() or rewards.pay_terminal is False:
        return entries
    if rewards.pay_terminal is None:
        if (paid == paid[0]).all():  # One reward for all is a cost per step, which ends do not pay.
            return entries
        row = int(is_lost.argmax())
        raise ValueError(
            f"{names.describe(listed[0][row])} is terminal but has the reward {paid[row]:g}; pass "
            "pay_terminal=True to pay it as the episode ends, or False to drop it"
        )
    # Each terminal state with a reward gets one last step, which pays it and is done.
    ends, rows = np.unique(listed[0][is_lost], return_index=True)
    ones = np.ones_like(ends)
    last_steps = Transitions(ends, 0 * ones, ends, ones, paid[is_lost][rows], ones > 0)
    if entries.done is None:
        entries = entries._replace(done=np.zeros(len(reward), bool))
    return Transitions(*map(np.concatenate, zip(entries, last_steps, strict=True)))


def _look_up(
    listed: Sequence[np.ndarray],
    rewards: np.ndarray,
    wanted: Sequence[np.ndarray],
    describe: Callable[..., str],
) -> tuple[np.ndarray, np.ndarray]:
    """The reward of each transition, and which rows of the reward table no transition uses.

    Args:
        listed: the reward table's key columns, such as its states and its actions.
        rewards: its rewards.
        wanted: the same key columns of the transitions.
        describe: names a key in a message.
    """
    key = np.zeros(len(rewards) + len(wanted[0]), np.int64)
    for columns in zip(listed, wanted, strict=True):
        column = np.concatenate(columns)  # The keys are renumbered so that they fit in 64 bits.
        key = np.unique(key * (column.max() + 1) + column, return_inverse=True)[1]
    given, needed = np.split(key, [len(rewards)])
    table = np.zeros(key.max() + 1)
    table[given] = rewards
    for row in np.flatnonzero((table[given] != rewards) & ~np.isnan(rewards))[:1]:
        raise ValueError(
            f"the table of rewards gives {describe(*(x[row] for x in listed))} both "
            f"{rewards[row]:g} and {table[given[row]]:g}"
        )
    for row in np.flatnonzero(~np.isin(needed, given))[:1]:
        raise ValueError(
            f"the table of rewards has no row for {describe(*(x[row] for x in wanted))}; "
            "add one, with 0 if it pays nothing"
        )
    return table[needed], ~np.isin(given, needed)
