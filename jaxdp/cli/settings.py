"""The settings of a sweep config, numbered in C order."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdp.sweeps.axes import settings_at, settings_shape

Setting = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every combination of the axes, or their entries side by side.

    An axis of numbers is an array of floats or integers. Any other is an array of objects.
    """

    axes: dict[str, np.ndarray]
    product: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions in front of each result."""
        return settings_shape(self.axes, product=self.product) if self.axes else (1,)

    @property
    def size(self) -> int:
        """How many there are."""
        return math.prod(self.shape)

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """The axes as arrays of numbers or text, which need no pickle."""
        return {
            name: np.array(list(map(_text, axis))) if axis.dtype == object else axis
            for name, axis in self.axes.items()
        }

    def __getitem__(self, number: int) -> Setting:
        entries = settings_at(list(self.axes.values()), self.shape, np.array([number]))
        return {name: entry.item() for name, entry in zip(self.axes, entries, strict=True)}

    def number_of(self, setting: Setting) -> int | None:
        """The number of this setting, if it is one of these."""
        matches = [_equal(axis, setting[name]) for name, axis in self.axes.items()]
        if not self.product:
            matches = [np.all(matches, 0)]
        if not all(match.any() for match in matches):
            return None
        return int(np.ravel_multi_index([match.argmax() for match in matches], self.shape))

    def nearest(self, setting: Setting) -> dict[str, int]:
        """For each axis, the place of the entry that is nearest to this setting's."""
        return {
            name: int(
                _equal(axis, setting[name]).argmax()
                if axis.dtype == object
                else np.abs(axis - setting[name]).argmin()
            )
            for name, axis in self.axes.items()
        }


def _equal(axis: np.ndarray, entry: Any) -> np.ndarray:
    return np.array([x == entry for x in axis]) if axis.dtype == object else axis == entry


def _text(entry: Any) -> str:
    return entry if isinstance(entry, str) else json.dumps(entry, ensure_ascii=False, default=str)


def spelled(setting: Mapping[str, Any]) -> str:
    """A setting in words."""
    return ", ".join(f"{name} = {spelled_entry(x)}" for name, x in setting.items())


def spelled_entry(entry: Any) -> str:
    """One entry of an axis, on one line. Ten digits keep a gamma near 1 from reading as 1."""
    if isinstance(entry, float):
        return f"{entry:.10g}" if 0 < abs(1 - entry) < 1e-3 else f"{entry:g}"
    return "/".join(_text(entry).strip().splitlines())
