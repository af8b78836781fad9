"""Which cells of a table name the same state or action."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxdp.files.cells import Cells
from jaxdp.files.header import NUMBER

_NUMBER = re.compile(NUMBER)
_WHOLE = re.compile(r"[+-]?[0-9]{1,18}(\.0*)?")
_PADDED = re.compile(r"[+-]?0[0-9].*|.*\.[0-9]*[1-9]0+")


class Names(NamedTuple):
    """The labels of a model."""

    states: list[Any]
    actions: list[Any]

    def describe(self, state: int, action: int | None = None, next_state: int | None = None) -> str:
        """Name a state, a pair or a transition in a message."""
        text = f"state {self.states[state]!r}"
        text += "" if action is None else f", action {self.actions[action]!r}"
        return text + ("" if next_state is None else f", next_state {self.states[next_state]!r}")


def read_labels(*columns: tuple[Cells, str]) -> tuple[list[Any], list[np.ndarray]]:
    """The labels in these columns, in ascending order, and each cell's place among them."""
    for cells, column in columns:
        cells.require(column)
    if all(cells.has_plain_integers(column) for cells, column in columns):
        integers = [cells.array(f"{column}::BIGINT") for cells, column in columns]
        unique, place = np.unique(np.concatenate(integers), return_inverse=True)
        return unique.tolist(), np.split(place, np.cumsum(list(map(len, integers)))[:-1])
    spelled, codes = zip(*(cells.spellings(column) for cells, column in columns), strict=True)
    label = _as_labels(set().union(*(named := _match(spelled))))
    labels = sorted(label.values())
    number = {x: i for i, x in enumerate(labels)}
    return labels, [
        np.array([number[label[name]] for name in names], int)[code]
        for names, code in zip(named, codes, strict=True)
    ]


def _as_labels(names: set[str]) -> dict[str, Any]:
    """Numbers, if all names are numbers and no two would become the same; else the names."""
    labels: dict[str, Any] = {}
    if all(map(_WHOLE.fullmatch, names)):
        labels = {name: int(name.partition(".")[0]) for name in names}
    elif all(_NUMBER.fullmatch(name) and abs(float(name)) < np.inf for name in names):
        is_identifier = re.compile(r"[+-]?[0-9]{16}").match  # A float would lose its last digits.
        labels = {} if any(map(is_identifier, names)) else {name: float(name) for name in names}
    return labels if len(set(labels.values())) == len(names) else {name: name for name in names}


def _match(columns: Sequence[list[str]]) -> list[list[str]]:
    """Each column's spellings, with a number respelled as an earlier column has it.

    Within a column, `1.1` and `1.10` are different labels. Between columns, `1` and `1.0` are the
    same one, since a writer formats each column by itself.
    """
    known: dict[Decimal, list[str]] = defaultdict(list)
    is_fixed: dict[str, bool] = {}
    named = []
    for column in columns:
        groups: dict[Decimal, list[str]] = defaultdict(list)
        for text in filter(_NUMBER.fullmatch, column):
            groups[Decimal(text)].append(text)
        if groups:
            is_fixed |= dict.fromkeys(column, _has_fixed_format(column))
        respelled: dict[str, str] = {}
        for number, texts in groups.items():
            earlier = known[number]
            respelled |= {text: _respell(text, texts, earlier, is_fixed) for text in texts}
            earlier += {respelled[text] for text in texts}.difference(earlier)
        named.append([respelled.get(text, text) for text in column])
    return named


def _respell(text: str, beside: list[str], earlier: list[str], is_fixed: dict[str, bool]) -> str:
    """The spelling by which this number is known.

    `beside` are its spellings in the same column, and `earlier` those in the columns before.
    """
    if text in earlier or not earlier:
        return text
    same = [other for other in earlier if _without_point(other) == _without_point(text)]
    if len(same) == 1:
        return same[0]
    if len(beside) > 1:
        return text
    longer = max(text, earlier[0], key=len)
    if len(earlier) > 1 or (_PADDED.fullmatch(longer) and not is_fixed[longer]):
        raise ValueError(
            f"the labels {text!r} and {earlier[0]!r}, in different columns, may or may not be the "
            "same; spell both one way, or give one of them another name"
        )
    return earlier[0]


def _without_point(text: str) -> str:
    return re.sub(r"\.0*$", "", text)


def _has_fixed_format(column: list[str]) -> bool:
    """Whether extra zeros are the writer's: all cells have as many decimals, or as many digits."""
    decimals = {len(text.partition(".")[2]) for text in column}
    return len(decimals) == 1 and (decimals != {0} or len(set(map(len, column))) == 1)
