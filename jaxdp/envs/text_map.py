"""A gridworld drawn as text."""

from collections.abc import Sequence

import numpy as np

from jaxdp.core.checks import Input, as_array, precision
from jaxdp.envs._parameters import check_finite
from jaxdp.envs.grid import gridworld
from jaxdp.models.grid import GridMDP

_SYMBOLS = ".F#SGHX"


def text_map(
    layout: str | Sequence[str] = ("...G", ".#.H", "S..."),
    *,
    slip: Input = 0.2,
    step_reward: Input = -0.04,
    goal_reward: Input = 1.0,
    hazard_reward: Input = -1.0,
) -> GridMDP:
    """A gridworld from a text map. The defaults are Russell and Norvig's 4x3 world.

    `.` or `F` is free, `#` a wall, `S` a start, `G` a goal, `H` a hole that ends the episode, and
    `X` a hazard that does not. Give a list of rows, or one string with a row on each line.

    Args:
        layout: the map.
        slip: as in `gridworld`.
        step_reward: paid for every move, the last included.
        goal_reward: added for a move that ends in a goal.
        hazard_reward: added for a move that ends in a hole or a hazard.

    >>> round(float(jaxdp.solve(jaxdp.envs.text_map(), 1.0).value[8]), 6)
    0.705308
    """
    check_finite(step_reward=step_reward, goal_reward=goal_reward, hazard_reward=hazard_reward)
    cells = _parse(layout)
    dtype = precision(slip, step_reward, goal_reward, hazard_reward)
    step, goal, hazard = (
        as_array("reward", x, dtype) for x in (step_reward, goal_reward, hazard_reward)
    )
    is_start = (cells == "S").ravel()
    return gridworld(
        *cells.shape,
        slip=slip,
        walls=cells == "#",
        terminal=np.isin(cells, ["G", "H"]),
        rewards=step + goal * (cells == "G") + hazard * np.isin(cells, ["H", "X"]),
        start=is_start / is_start.sum() if is_start.any() else np.argmax(cells != "#"),
    )


def _parse(layout: str | Sequence[str]) -> np.ndarray:
    lines = layout.splitlines() if isinstance(layout, str) else layout
    rows = ["".join(str(line).split()).upper() for line in lines if str(line).strip()]
    if not rows or all(set(row) == {"#"} for row in rows):
        raise ValueError("layout has no free cell")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"layout row {number} has {len(row)} cells, but row 0 has {len(rows[0])}"
            )
        if unknown := set(row) - set(_SYMBOLS):
            raise ValueError(
                f"layout row {number} holds {min(unknown)!r}; the symbols are {' '.join(_SYMBOLS)}"
            )
    return np.array([list(row) for row in rows])
