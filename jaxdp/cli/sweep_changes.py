"""`jaxdp sweep`: where the optimal policy changes."""

from collections.abc import Iterator

import numpy as np

from jaxdp.cli.names import spell_entry, spell_setting
from jaxdp.cli.sweep_plan import Plan, Results

PREFIX = "policy_changes/"
MOST_LISTED = 5


def _paths(plan: Plan) -> dict[str, tuple[int, np.ndarray]]:
    """For each axis whose settings can be compared, its dimension and its entries in order."""
    settings, is_alike = plan.settings, plan.has_one_labelling
    if not settings.product:
        is_path = is_alike and plan.config.samples is None and settings.size > 1
        return {"setting": (0, np.arange(settings.size))} if is_path else {}
    return {
        name: (i, np.arange(len(axis)) if axis.dtype == object else axis.argsort(kind="stable"))
        for i, (name, axis) in enumerate(settings.axes.items())
        if len(axis) > 1 and (is_alike or name not in plan.static_axes)
    }


def count_changes(plan: Plan, results: Results) -> Results:
    """For each axis and setting, the states whose action must change on coming to that setting."""
    if "optimal" not in results:
        return {}
    return {
        PREFIX + name: np.moveaxis(_changes(np.moveaxis(results["optimal"], i, 0), order), 0, i)
        for name, (i, order) in _paths(plan).items()
    }


def _changes(optimal: np.ndarray, order: np.ndarray) -> np.ndarray:
    """An action is kept for as long as it is optimal, so a flip between ties is no change."""
    counts = np.zeros(optimal.shape[:-2], np.int32)
    differs = (optimal[order[1:]] != optimal[order[:-1]]).reshape(len(order) - 1, -1).any(1)
    kept = optimal[order[0]]
    for place in order[1:][differs]:
        here = optimal[place]
        kept = kept & here
        must_change = ~kept.any(-1) & here.any(-1)  # A state that is only padding has no action.
        kept = np.where(must_change[..., None], here, kept)
        counts[place] = must_change.sum(-1)
    return counts


def describe_changes(plan: Plan, results: Results) -> Iterator[str]:
    """For each axis, how often the policy changes, and where it does near the shown setting."""
    if "optimal" not in results:
        if not plan.is_soft:
            yield "The sweep is too large to keep its optimal actions, and so to compare policies."
        return
    settings, paths = plan.settings, _paths(plan)
    if not paths and plan.has_one_labelling and settings.size > 1:
        yield _describe_scatter(plan, results["optimal"])
    for name, (dimension, order) in paths.items():
        counts = results[PREFIX + name]
        along = name if settings.product else "the settings"
        if count := np.count_nonzero(counts):
            steps = counts.size // len(order) * (len(order) - 1)
            yield f"The optimal policy changes at {count:,} of {steps:,} steps along {along}."
            lines = np.moveaxis(counts, dimension, -1)[..., order]
            yield f"  {_describe_line(plan, lines, name, order)}."
        else:
            yield f"The optimal policy does not change along {along}."


def _describe_line(plan: Plan, counts: np.ndarray, name: str, order: np.ndarray) -> str:
    """The changes on the line of settings that has some, and is nearest to the shown setting."""
    settings = plan.settings
    shown = settings.nearest(plan.shown()) if settings.product else {}
    shown.pop(name, None)
    lines = np.argwhere(counts.any(-1))
    at = lines[np.abs(lines - np.array([list(shown.values())], int)).sum(1).argmin()].tolist()
    line, ticks = counts[*at], (settings.axes[name][order] if settings.product else order).tolist()
    places = np.flatnonzero(line)
    listed = [
        f"{spell_entry(ticks[k - 1])} to {spell_entry(ticks[k])} "
        f"({line[k]:,} state{'s' * int(line[k] > 1)})"
        for k in places[:MOST_LISTED]
    ]
    listed += [f"and {len(places) - MOST_LISTED:,} more"] * (len(places) > MOST_LISTED)
    where = spell_setting({x: settings.axes[x].item(i) for x, i in zip(shown, at, strict=True)})
    return f"At {where}: " * bool(where) + ", ".join(listed)


def _describe_scatter(plan: Plan, optimal: np.ndarray) -> str:
    """Random settings have no neighbours, so they are compared with one of them."""
    middle = len(optimal) // 2
    count = (optimal & optimal[middle]).any(-1).all(-1).sum()
    return (
        f"{count:,} of {len(optimal):,} settings share an optimal policy with "
        f"{spell_setting(plan.settings[middle])}."
    )
