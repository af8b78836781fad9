"""Rewards from a table of their own: by state, by state and action, or by transition."""

from collections.abc import Callable, Sequence

import numpy as np


def look_up(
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
        column = np.concatenate(columns)  # Numbering afresh each time keeps the key in 64 bits.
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
