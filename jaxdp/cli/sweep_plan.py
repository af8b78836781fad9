"""A sweep config joined to its model."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdp.cli.config import Setting, Settings, SweepConfig
from jaxdp.cli.criterion import Criterion
from jaxdp.cli.folder import model_digest, probe
from jaxdp.cli.names import Solver, plain_name
from jaxdp.cli.sources import Source
from jaxdp.core.checks import is_traced
from jaxdp.core.solution import Solution
from jaxdp.files.labelled import Labelled
from jaxdp.sweeps.program import trace_setting
from jaxdp.textbook.model import MDP
from jaxdp.unstable.tracing import digest

Results = dict[str, np.ndarray]
"""Arrays under the names that they have in the results file."""

_EXACT_INTEGERS = 2**53
"""Up to here a float64 holds every integer."""


class Group(NamedTuple):
    """The settings that agree on every axis that cannot be traced. One program solves them."""

    fixed: Setting
    traced: Settings
    numbers: np.ndarray
    """Their numbers among all settings."""


class Outline(NamedTuple):
    """What is kept of a group's model, so that the models need not all be in memory."""

    states: Any
    actions: Any
    identity: str


class Plan:
    """The model and the solver's arguments at each setting.

    Making a plan builds the model of every group, and checks the ends of every other axis.
    """

    def __init__(self, config: SweepConfig, source: Source) -> None:
        self.config, self.source, self.settings = config, source, config.settings
        own = {"gamma"} | {name for name in ("temperature", "horizon") if not source.takes(name)}
        self.model_axes = [name for name in config.axes if name not in own]
        if "temperature" in own and "temperature" in config.axes:
            config.check_temperatures(self.settings.axes["temperature"])
        self._sweeps_horizon = "horizon" in own and "horizon" in config.axes
        if self._sweeps_horizon:
            self._check_horizons()
        self.criterion(self.settings[0]).refuse(config.solvers, **self.options(self.settings[0]))
        self._built: tuple[Setting, Labelled] | None = None
        self._identity_of_first: str | None = None
        self.static_axes = self._find_static_axes() + ["horizon"] * self._sweeps_horizon
        self.first = self.model(self.settings[0])
        self.groups = list(self._groups())
        self.outlines = list(map(self._outline, self.groups))
        self._check_ends()

    def model(self, setting: Setting) -> Labelled:
        """The model at a setting, which may be traced. The last concrete one is kept."""
        swept = {name: setting[name] for name in self.model_axes}
        if is_traced(swept):
            return self.source.build(self.config.parameters | swept)
        if self._built is None or self._built[0] != swept:
            self._built = swept, self.source.build(self.config.parameters | swept)
        return self._built[1]

    def criterion(self, setting: Setting) -> Criterion:
        """What is maximised at a setting."""
        horizon = setting["horizon"] if self._sweeps_horizon else self.config.horizon
        return Criterion.of(setting.get("gamma", self.config.gamma), horizon, self.config.average)

    @property
    def highest(self) -> Criterion:
        """The criterion of the first setting, with the highest gamma."""
        first = self.criterion(self.settings[0])
        return first if first.is_average else first._replace(gamma=float(self.config.gammas.max()))

    def solve(self, solver: Solver, mdp: MDP, setting: Setting) -> Solution:
        """A solver's answer at a setting."""
        criterion = self.criterion(setting)
        is_open = criterion.is_discounted and is_traced(criterion.gamma)
        max_gamma = self.highest.gamma if is_open else None
        return criterion.solve(solver, mdp, **self.options(setting), max_gamma=max_gamma)

    def temperature(self, setting: Setting) -> Any:
        """The weight of the policy's entropy at a setting, or None."""
        if "temperature" in self.model_axes:
            return self.config.temperature
        return setting.get("temperature", self.config.temperature)

    def options(self, setting: Setting) -> dict[str, Any]:
        """The keywords of the solvers at a setting."""
        limits = {"tol": self.config.tol, "max_iterations": self.config.max_iterations}
        return limits | {"temperature": self.temperature(setting)}

    @property
    def is_soft(self) -> bool:
        """Whether there is a temperature."""
        return self.temperature(self.settings[0]) is not None

    @property
    def has_one_labelling(self) -> bool:
        """Whether every setting has the same states and actions."""
        return all(outline[:2] == self.outlines[0][:2] for outline in self.outlines)

    @property
    def largest(self) -> tuple[int, int]:
        """The most states, and the most actions, of any setting."""
        states, actions, _ = zip(*self.outlines, strict=True)
        return max(map(len, states)), max(map(len, actions))

    def shown(self) -> Setting:
        """The setting to print: as the config says, and else the middle one."""
        wanted = {plain_name(name): x for name, x in self.config.show.items()}
        shape = self.settings.shape
        setting = self.settings[int(np.ravel_multi_index([n // 2 for n in shape], shape))]
        for name, entry in setting.items():
            x: Any = wanted.get(plain_name(name), entry)
            if isinstance(entry, int) and isinstance(x, float) and x.is_integer():
                x = int(x)
            setting[name] = float(x) if isinstance(entry, float) else x
        return setting

    def _check_horizons(self) -> None:
        """Require whole horizons. They cannot be traced, so each makes a group of its own."""
        axes = self.settings.axes
        if self.config.horizon is not None:
            raise ValueError("give horizon once: under [axes], or above the first table")
        horizons = None if axes["horizon"].dtype == object else _as_integers(axes["horizon"])
        if horizons is None or horizons.min() < 1:
            found = axes["horizon"].tolist()
            raise ValueError(f"axes.horizon must hold whole numbers from 1 up, found {found}")
        self.settings = dataclasses.replace(self.settings, axes=axes | {"horizon": horizons})

    def _find_static_axes(self) -> list[str]:
        """The axes that the model cannot take traced, such as a size. Settles each axis's type.

        Numbers are traced as floats. Whole numbers are integers where floats will not do.
        """
        given = self.settings.axes
        numeric = [name for name in self.model_axes if given[name].dtype != object]
        static = [name for name in self.model_axes if name not in numeric]
        whole = {name: _as_integers(given[name]) for name in numeric}
        axes = given | {name: _as_floats(given[name]) for name in numeric}
        self.settings = dataclasses.replace(self.settings, axes=axes)
        origin = self.settings[0]
        self._identity_of_first = self._try(origin, {name: axes[name] for name in numeric})
        if self._identity_of_first is not None:
            return static
        origin |= {name: axis[0].item() for name, axis in whole.items() if axis is not None}
        for name in numeric:
            if self._try(origin, {name: axes[name]}):
                continue
            if (integers := whole[name]) is not None:
                axes[name] = integers
            if integers is None or not self._try(origin, {name: integers}):
                static.append(name)
        return [name for name in self.model_axes if name in static]

    def _try(self, setting: Setting, traced: dict[str, np.ndarray]) -> str | None:
        try:
            return self._identity(setting, traced)
        except Exception:  # A real fault is raised later, when the model is built untraced.
            return None

    def _identity(self, setting: Setting, traced: dict[str, np.ndarray]) -> str:
        """A digest of the operations and arrays that make the model from the traced axes."""
        if not traced:
            return model_digest(self.model(setting).mdp)
        return digest(trace_setting(lambda **swept: probe(self.model(setting | swept).mdp), traced))

    def _outline(self, group: Group) -> Outline:
        setting = self.settings[int(group.numbers[0])]
        model = self.model(setting)
        identity = self._identity_of_first if group is self.groups[0] else None
        traced = {name: x for name, x in group.traced.axes.items() if name in self.model_axes}
        return Outline(model.states, model.actions, identity or self._identity(setting, traced))

    def _check_ends(self) -> None:
        """Build the model at both ends of each traced axis, where a bad value can be named."""
        settings = self.settings
        for name, axis in settings.axes.items():
            if name in self.model_axes and name not in self.static_axes:
                for end in {int(axis.argmin()), int(axis.argmax())} - {0}:
                    moved = settings[0] | {name: axis[end].item()}
                    self.model(moved if settings.product else settings[end])

    def _groups(self) -> Iterator[Group]:
        settings, static = self.settings, self.static_axes
        traced = {name: axis for name, axis in settings.axes.items() if name not in static}
        numbers = np.arange(settings.size).reshape(settings.shape)

        def fixed(members: np.ndarray) -> Setting:
            first = settings[int(members[0])]
            return {name: first[name] for name in static}

        if settings.product:
            for places in itertools.product(*(range(len(settings.axes[x])) for x in static)):
                at = dict(zip(static, places, strict=True))
                members = numbers[tuple(at.get(x, slice(None)) for x in settings.axes)].ravel()
                yield Group(fixed(members), Settings(traced, product=True), members)
            return
        codes = [np.unique(settings.labels[name], return_inverse=True)[1] for name in static]
        which = np.unique([0 * numbers, *codes], axis=1, return_inverse=True)[1].ravel()
        for kind in dict.fromkeys(which.tolist()):
            members = np.flatnonzero(which == kind)
            # The numbers give a group its length even if it has no traced axis.
            part = {name: axis[members] for name, axis in traced.items()} or {"": members}
            yield Group(fixed(members), Settings(part, product=False), members)


def _as_floats(axis: np.ndarray) -> np.ndarray:
    return axis.astype(float) if np.abs(axis).max() <= _EXACT_INTEGERS else axis


def _as_integers(axis: np.ndarray) -> np.ndarray | None:
    """The axis as integers, if it is whole up to the rounding of a log spacing."""
    if axis.dtype.kind == "i":
        return axis
    whole = axis.round()
    is_whole = np.allclose(axis, whole, rtol=1e-14, atol=0)
    return whole.astype(np.int64) if is_whole and np.abs(axis).max() <= _EXACT_INTEGERS else None
