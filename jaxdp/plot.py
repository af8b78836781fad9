"""Pictures of solutions and sweeps. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from jaxdp.analysis import optimal_actions
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.files.writing import printable
from jaxdp.models.grid import MOVES, GridMDP
from jaxdp.sweeps.axes import axis_labels, settings_shape
from jaxdp.textbook.model import MDP

_LONGEST_TICK = 24


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # noqa: PLC0415, it is slow, and only new axes need it

    return pyplot.subplots(layout="constrained")[1]


def _plain(text: Any) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def grid(
    mdp: MDP,
    solution: Solution | Input,
    gamma: Input = None,
    *,
    policy: Input = None,
    ax: Axes | None = None,
    limits: tuple[float, float] | None = None,
    colorbar: bool = True,
) -> Axes:
    """A gridworld's values, with an arrow for each action taken.

    Walls are grey. A terminal cell is ringed, and shows the reward for entering it.

    Args:
        mdp: a gridworld.
        solution: a `Solution`, or values `[S]`.
        gamma: if given with a `Solution`, every action that ties for best has an arrow.
        policy: actions `[S]`, or weights `[S, A]`, to draw in place of the solution's.
        ax: where to draw.
        limits: the range of the colours.
        colorbar: whether to add the scale.
    """
    if not isinstance(mdp, GridMDP):
        raise ValueError(f"mdp must be a gridworld, found {mdp!r}")
    ax, shape = _axes(ax), (mdp.rows, mdp.cols)
    if isinstance(solution, Solution):
        if policy is None:
            is_hard = gamma is not None and solution.policy.ndim == 1
            policy = optimal_actions(mdp, solution, gamma) if is_hard else solution.policy
        solution = solution.value
    if np.size(solution) != mdp.num_states:
        raise ValueError(
            f"solution must hold {mdp.num_states} values, found shape {np.shape(solution)}. Of a "
            "plan, draw one period, as in grid(mdp, plan.value[0], policy=plan.policy[0])"
        )
    value, walls = np.asarray(solution, float).reshape(shape), np.asarray(mdp.walls).reshape(shape)
    terminal = np.asarray(mdp.terminal).reshape(shape)
    is_live = ~terminal & np.isfinite(value)
    low, high = limits or (None, None)
    image = ax.imshow(np.ma.masked_where(~is_live, value), cmap="YlGnBu_r", vmin=low, vmax=high)
    ax.imshow(np.ma.masked_where(~walls, walls * 0.6), cmap="Greys", vmin=0, vmax=1)
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="value", shrink=0.85)
    ink = np.where(is_live & (np.asarray(image.norm(value)) < 0.42), "white", "black")
    for row, col in np.argwhere(terminal & ~walls):
        corner = col - 0.42, row - 0.42
        ax.add_patch(Rectangle(corner, 0.84, 0.84, fill=False, edgecolor="crimson", linewidth=2))
    has_numbers = max(shape) <= 8
    paid, size = np.asarray(mdp.cell_rewards).reshape(shape), 9 if max(shape) <= 4 else 7
    for row, col in np.argwhere(~walls & has_numbers):
        text = f"end\n{paid[row, col]:+.3g}" if terminal[row, col] else f"{value[row, col] + 0:.3g}"
        ax.text(col, row, text, ha="center", va="center", color=ink[row, col], fontsize=size)
    if policy is not None and max(shape) <= 64:
        _arrows(ax, np.asarray(policy), is_live, ink, inset=0.24 if has_numbers else 0.0)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def _arrows(ax: Axes, policy: np.ndarray, shown: np.ndarray, ink: np.ndarray, inset: float) -> None:
    weights = np.eye(4)[policy] if policy.ndim == 1 else policy.astype(float)
    weights = weights.reshape(*shown.shape, 4)
    weights = weights / np.maximum(weights.max(-1, keepdims=True), 1e-300)
    row, col, action = np.nonzero((weights > 0.05) & shown[..., None])
    down, right = np.array(MOVES)[action].T
    length = (0.46 - inset) * weights[row, col, action]
    ax.quiver(
        col + inset * right, row + inset * down, length * right, length * down,
        color=ink[row, col].tolist(),
        angles="xy", scale_units="xy", scale=1, units="xy", width=0.035 if inset else 0.06,
        headwidth=4, headlength=3.5, headaxislength=3.2,
    )  # fmt: skip


def convergence(
    solutions: Solution | Mapping[str, Solution], *, exact: Input = None, ax: Axes | None = None
) -> Axes:
    """The change at each iteration on a log scale, or the error if `exact` values are given.

    Args:
        solutions: one or several by name, each solved with `history`.
        exact: `[S]`, the values to measure the error against.
        ax: where to draw.
    """
    named = {"": solutions} if isinstance(solutions, Solution) else solutions
    if not isinstance(named, Mapping):
        raise ValueError("solutions must be a Solution, or a dict from names to solutions")
    ax, lines = _axes(ax), []
    for name, solution in named.items():
        if solution.history is None:
            raise ValueError(f"solution {name} has no history; solve with history=n")
        curve = np.asarray(solution.history.residual)
        if exact is not None:
            finite = np.isfinite(exact)
            errors = np.asarray(solution.history.value)[:, finite] - np.asarray(exact)[finite]
            curve = np.abs(errors).max(1)
        iterations = np.arange(1, len(curve) + 1)
        lines += ax.plot(iterations, np.where(curve > 0, curve, np.nan), marker=".")
    label = "sup-norm change" if exact is None else "sup-norm error"
    ax.set(xlabel="iteration", ylabel=label, yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.3)
    if any(named):
        ax.legend(lines, list(map(_plain, named)))
    return ax


def _slice(
    values: Input, axes: Mapping[str, Input], at: Mapping[str, Any] | None, product: bool, ndim: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Results with `ndim` dimensions of their own, over one or two axes in ascending order."""
    array, ticks, at = np.asarray(values), axis_labels(axes), at or {}
    shape = settings_shape(ticks, product=product)
    if array.shape[: len(shape)] != shape or array.ndim != len(shape) + ndim:
        raise ValueError(f"expected results over axes {shape}, found shape {array.shape}")
    if stray := at.keys() - ticks.keys():
        raise ValueError(f"at names {min(stray)!r}, which is not among the axes {list(ticks)}")
    drawn = {name: axis for name, axis in ticks.items() if name not in at}
    if len(drawn) not in (1, 2):
        raise ValueError(
            f"a picture has one or two axes, found {list(drawn)}; fix the others with at, as in "
            f"at={{{list(ticks)[-1]!r}: {list(ticks.values())[-1].item(0)!r}}}"
        )
    places = {name: _nearest(name, ticks[name], entry) for name, entry in at.items()}
    if not product:
        keep = np.ones(shape, bool)
        for name, place in places.items():
            keep &= ticks[name] == ticks[name][place]
        return array[keep], {name: axis[keep] for name, axis in drawn.items()}
    orders = {
        name: np.argsort(axis) if _is_numeric(axis) else np.arange(len(axis))
        for name, axis in drawn.items()
    }
    array = array[tuple(places.get(name, slice(None)) for name in ticks)]
    return array[np.ix_(*orders.values())], {name: drawn[name][i] for name, i in orders.items()}


def _is_numeric(axis: np.ndarray) -> bool:
    return axis.dtype.kind in "iuf"


def _nearest(name: str, axis: np.ndarray, entry: Any) -> int:
    if _is_numeric(axis):
        return int(np.abs(axis.astype(float) - float(entry)).argmin())
    if entry not in axis.tolist():
        raise ValueError(f"at gives {name} the value {entry!r}, which is not on that axis")
    return axis.tolist().index(entry)


def _positions(ruler: Any, name: str, axis: np.ndarray) -> np.ndarray:
    """Label the x or y axis. Entries that are not numbers are spaced evenly."""
    ruler.set_label_text(_plain(name))
    if _is_numeric(axis):
        return axis
    place = {entry: i for i, entry in enumerate(dict.fromkeys(axis.tolist()))}
    ruler.set_ticks(range(len(place)), [_plain(printable(x)[:_LONGEST_TICK]) for x in place])
    return np.array([place[entry] for entry in axis.tolist()])


def heatmap(
    values: Input,
    axes: Mapping[str, Input],
    *,
    at: Mapping[str, Any] | None = None,
    product: bool = True,
    label: str = "",
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """One number for each setting of a sweep: a heatmap over two axes, or a curve over one.

    Args:
        values: what `sweep` returned for one scalar output.
        axes: the sweep's axes. The first that is drawn runs across.
        at: a value for each axis that is not drawn. The nearest entry of the axis is taken.
        product: as it was given to `sweep`. If False, each setting is a dot.
        label: the name of the quantity.
        ax: where to draw.
        **style: passed to `pcolormesh`, or to `scatter`.
    """
    array, drawn = _slice(values, axes, at, product, 0)
    ax = _axes(ax)
    ticks = [_positions(*x) for x in zip((ax.xaxis, ax.yaxis), drawn, drawn.values(), strict=False)]
    if len(ticks) == 1:
        ax.plot(ticks[0], array, marker=".", linestyle="-" if product else "")
        ax.set(ylabel=_plain(label))
        ax.grid(alpha=0.3)
        return ax
    colours: Any
    if product:
        colours = ax.pcolormesh(*ticks, np.ma.masked_invalid(array.T), shading="nearest", **style)
    else:
        colours = ax.scatter(ticks[0], ticks[1], c=np.ma.masked_invalid(array), **style)
    scale = ax.figure.colorbar(colours, ax=ax, label=_plain(label))
    if array.dtype.kind in "iu":
        scale.locator = MaxNLocator(integer=True)
        scale.minorticks_off()
    return ax


def policy_regions(optimal: Input) -> np.ndarray:
    """Number the settings so that those with the same number share an optimal policy.

    Args:
        optimal: boolean `[..., S, A]`, `optimal_actions` at each setting.
    """
    optimal = np.asarray(optimal, bool)
    settings = optimal.reshape(-1, optimal.shape[-2] * optimal.shape[-1])
    sets, which = np.unique(settings, axis=0, return_inverse=True)
    shared = np.zeros((0, *optimal.shape[-2:]), bool)
    region = np.zeros(len(sets), int)
    # Settings with few ties come first and start the regions. One with many ties may fit several
    # regions, and joins the first.
    for i in np.argsort(sets.sum(1), kind="stable"):
        actions = sets[i].reshape(optimal.shape[-2:])
        fits = np.flatnonzero((shared & actions).any(-1).all(-1))
        if not len(fits):
            shared, fits = np.concatenate([shared, actions[None]]), np.array([len(shared)])
        region[i] = fits[0]
        shared[fits[0]] &= actions
    _, first_seen, number = np.unique(region[which.ravel()], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_seen))[number].reshape(optimal.shape[:-2])


def policy_changes(
    optimal: Input,
    axes: Mapping[str, Input],
    *,
    at: Mapping[str, Any] | None = None,
    product: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Where over a sweep the optimal policy really changes. A flip between ties is no change.

    Args:
        optimal: `optimal_actions` at each setting, as `sweep` returns it.
        axes: the sweep's axes.
        at: a value for each axis that is not drawn, such as `{"cost": 2.0}`. One or two remain.
        product: as it was given to `sweep`.
        ax: where to draw.
    """
    array, drawn = _slice(optimal, axes, at, product, 2)
    regions = policy_regions(array) + 1
    count = int(regions.max())
    maps = matplotlib.colormaps
    colours = maps["tab10"] if count <= 10 else maps["turbo"].resampled(count)
    style: Any = {"cmap": colours, "norm": BoundaryNorm(np.arange(count + 1) + 0.5, count)}
    return heatmap(regions, drawn, product=product, label="optimal policy number", ax=ax, **style)
