"""The gridworld."""

import numpy as np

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
from jaxdp.models.grid import MOVES, GridMDP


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
        start: a distribution `[S]` or one cell's number; by default cell 0.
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
            start=checks.start(start, rows * cols, dtype),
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
