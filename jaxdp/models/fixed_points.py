"""Fixed points of rules that compute each state from its successors."""

from typing import Any, NamedTuple

from jax import Array

from jaxdp.core.control import repeat
from jaxdp.core.reductions import anywhere
from jaxdp.models.ordered import Update, pass_in_order

_CYCLES = 2**20
"""Sweeps for a pass in order, if the caller sets no limit: a search settles long before."""


class FixedPoint(NamedTuple):
    """Where an iteration ended."""

    x: Array
    is_settled: Array


def fixed_point(
    update: Update, tables: Any, x: Array, active: Array, most: Array | int | None = None
) -> FixedPoint:
    """Update the states until none changes, for at `most` so many sweeps. See `pass_in_order`."""
    x, _, is_settled = pass_in_order(
        update, tables, x, None, active, _CYCLES if most is None else most
    )

    def advance(_: Array, old: FixedPoint) -> FixedPoint:
        x, _ = update(tables, old.x, None)
        return FixedPoint(x, ~anywhere(x != old.x))

    def unfinished(n: Array, state: FixedPoint) -> Array:
        return ~state.is_settled & (True if most is None else n < most)

    return repeat(unfinished, advance, FixedPoint(x, is_settled | ~active))
