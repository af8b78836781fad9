"""Problems on a grid: the gridworld, maps drawn as text, the frozen lake and the cliff."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_memory,
    check_shape,
    check_size,
    namespace,
    on_device,
    precision,
)
from jaxdp.envs._parameters import check_finite, check_fractions
from jaxdp.models.grid import MOVES, WAYS, GridMDP
from jaxdp.textbook.model import MDP

_SYMBOLS = ".F#SGHX"
_LAKES = {
    "4x4": "SFFF FHFH FFFH HFFG",
    "8x8": "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}


def gridworld(
    rows: int = 4,
    cols: int = 4,
    *,
    slip: Input = 0.0,
    walls: Input = None,
    terminal: Input = None,
    rewards: Input = -1.0,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> GridMDP:
    """A grid with four slippery moves: 0 up, 1 down, 2 left, 3 right.

    Cells are numbered `row * cols + col`. An edge or a wall leaves the agent in place. Every
    argument but the size may be traced.

    Args:
        rows: the height.
        cols: the width.
        slip: a move goes as meant with probability `1 - slip`, and to each side with `slip / 2`.
        walls: boolean `[rows, cols]`. Wall cells are worth 0.
        terminal: boolean `[rows, cols]`; by default the last cell.
        rewards: a number or `[rows, cols]`, paid for the cell in which a move ends.
        start: a distribution, one cell's number or its row and column; by default cell 0.
        max_states: larger models are refused.

    >>> float(jaxdp.solve(jaxdp.envs.gridworld(4, 4), 1.0).value[0])
    -6.0
    """
    shape = rows, cols = check_count("rows", rows), check_count("cols", cols)
    check_size(rows * cols, max_states)
    dtype = precision(slip, rewards)
    # Each cell has a reward, a start probability and six flags, on the host and on the device.
    check_memory(f"a grid of {rows:,} by {cols:,}", 2 * rows * cols * (2 * dtype.itemsize + 6))

    checks = Checks()
    slip = checks.fraction("slip", slip, dtype)
    walls = checks.flags("walls", walls, "[rows, cols]", shape, default=False)
    if terminal is None:
        terminal = np.zeros(shape, bool)
        terminal[-1, -1] = True
    terminal = checks.flags("terminal", terminal, "[rows, cols]", shape, default=False)
    rewards = as_array("rewards", rewards, dtype)
    check_shape("rewards", rewards, {"[]": (), "[rows, cols]": shape})
    paid = namespace(walls, rewards).where(walls, 0, rewards)
    checks.require(
        abs(paid) < np.inf,
        lambda row, col: (
            f"rewards must be finite, found {paid[row, col]} at row {row}, column {col} "
            f"(state {row * cols + col}); use walls to close a cell"
        ),
    )

    xp = namespace(walls)
    free = xp.pad(~walls, 1)
    can_move = [
        free[1 + down : 1 + down + rows, 1 + right : 1 + right + cols] for down, right in MOVES
    ]
    return on_device(
        GridMDP(
            start=checks.start(start, shape, dtype),
            terminal=(terminal | walls).ravel(),
            walls=walls.flatten(),
            can_move=xp.stack(can_move).reshape(4, -1),
            cell_rewards=paid.ravel(),
            slip=slip.copy(),
            valid=checks.valid,
            rows=rows,
            cols=cols,
        )
    )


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
    cells = _parse_layout(layout)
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


def _parse_layout(layout: str | Sequence[str]) -> np.ndarray:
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


def frozen_lake(layout: str | Sequence[str] = "4x4", *, slip: Input = 2 / 3) -> GridMDP:
    """Gymnasium's FrozenLake: cross the ice to a goal that pays 1, without falling into a hole.

    Actions are numbered as in `gridworld`, not as in Gymnasium.

    Args:
        layout: "4x4", "8x8" or a map as in `text_map`.
        slip: as in `gridworld`.
    """
    if isinstance(layout, str) and layout in _LAKES:
        layout = _LAKES[layout].split()
    return text_map(layout, slip=slip, step_reward=0, goal_reward=1, hazard_reward=0)


def cliff_walking(
    rows: int = 4, cols: int = 12, *, slip: Input = 0.0, fall_reward: Input = -100.0
) -> MDP:
    """Walk from one bottom corner to the other, past a cliff (Sutton and Barto, example 6.6).

    A step pays -1. A step over the cliff pays `fall_reward` and leads back to the start. Cells,
    actions and slip are as in `gridworld`; Gymnasium's slippery version has a slip of 2/3.
    """
    rows, cols = check_count("rows", rows, least=2), check_count("cols", cols, least=2)
    check_fractions(slip=slip)
    check_finite(fall_reward=fall_reward)
    params = slip, fall_reward, np.array([rows - 1, cols - 1])
    return function_mdp(
        _cliff_step,
        params,
        states=(rows, cols),
        num_actions=4,
        num_events=3,
        terminal=_is_goal,
        start=(rows - 1) * cols,
    )


def _cliff_step(
    params: Input, cell: Array, action: Array, way: Array
) -> tuple[Array, Array, Array]:
    slip, fall_reward, goal = params
    row, col = landing = jnp.clip(cell + jnp.array(MOVES)[jnp.array(WAYS)[action, way]], 0, goal)
    falls = (row == goal[0]) & (col > 0) & (col < goal[1])
    chance = jnp.where(way == 0, 1 - slip, slip / 2)
    return chance, jnp.where(falls, goal.at[1].set(0), landing), jnp.where(falls, fall_reward, -1)


def _is_goal(params: Input, cell: Array) -> Array:
    return (cell == params[2]).all()
