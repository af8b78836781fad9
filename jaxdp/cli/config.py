"""Sweep configs, and the settings that they describe. Settings are numbered in C order."""

import dataclasses
import functools
import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, FiniteFloat, PositiveInt

from jaxdp.cli.names import Solver, as_text, plain_name
from jaxdp.sweeps.axes import settings_at, settings_shape

Setting = dict[str, Any]
MOST_ENTRIES = 10**7
"""Of one axis."""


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
            name: np.array(list(map(as_text, axis))) if axis.dtype == object else axis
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


class Strict(pydantic.BaseModel):
    """A table of a config. An unknown key is an error, and a key's case does not count."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _plain_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        plain = {plain_name(key): value for key, value in table.items()}
        if len(plain) < len(table):
            raise ValueError(f"a key is given twice, in different spellings, among {list(table)}")
        return plain


Number = Annotated[FiniteFloat, Field(strict=True)]
Count = Annotated[int, Field(strict=True, gt=0, le=MOST_ENTRIES)]


class Range(Strict):
    """Evenly spaced values, both ends included, or the interval of random ones."""

    start: Number
    stop: Number
    count: Count | None = None
    spacing: Literal["linear", "log"] = "linear"

    @pydantic.model_validator(mode="after")
    def _log_needs_one_sign(self) -> Self:
        if self.spacing == "log" and self.start * self.stop <= 0:
            raise ValueError("log spacing needs a start and a stop of one sign, and not 0")
        return self

    def values(self, fractions: np.ndarray | None) -> np.ndarray:
        """All `count` values, or those that lie these fractions of the way from start to stop."""
        if self.count is not None:
            space = np.geomspace if self.spacing == "log" else np.linspace
            return _pick(space(self.start, self.stop, self.count), fractions)
        assert fractions is not None
        if self.spacing == "log":
            drawn = self.start * (self.stop / self.start) ** fractions
        else:
            drawn = self.start + (self.stop - self.start) * fractions
        return drawn.clip(*sorted((self.start, self.stop)))


def _pick(entries: np.ndarray, fractions: np.ndarray | None) -> np.ndarray:
    return entries if fractions is None else entries[(fractions * len(entries)).astype(int)]


def _is_number(entry: Any) -> bool:
    return isinstance(entry, int | float) and not isinstance(entry, bool)


def _as_array(entries: list[Any]) -> np.ndarray:
    """Floats or integers if these are numbers, and else objects."""
    if all(map(_is_number, entries)) and (numbers := np.array(entries)).dtype.kind in "if":
        return numbers
    return np.fromiter(entries, object, len(entries))


def _check_entries(entries: list[Any]) -> list[Any]:
    for entry in entries:
        if _is_number(entry) != _is_number(entries[0]):
            raise ValueError(f"an axis cannot mix {entries[0]!r} with {entry!r}")
        if isinstance(entry, float) and not np.isfinite(entry):
            raise ValueError(f"an axis must hold finite numbers, found {entry}")
    return entries


Entries = Annotated[list[Any], Field(min_length=1), pydantic.AfterValidator(_check_entries)]
Axis = Annotated[
    Annotated[Range, pydantic.Tag("range")] | Annotated[Entries, pydantic.Tag("list")],
    pydantic.Discriminator(lambda axis: "range" if isinstance(axis, dict | Range) else "list"),
]


class SweepConfig(Strict):
    """See docs/command.md."""

    model: str
    axes: Annotated[dict[str, Axis], Field(min_length=1)]
    parameters: dict[str, Any] = {}
    gamma: Number | None = None
    horizon: Count | None = None
    average: Annotated[bool, Field(strict=True)] = False
    temperature: Number | None = None
    product: bool = True
    samples: Count | None = None
    seed: Annotated[int, Field(strict=True, ge=0)] = 0
    solvers: Annotated[list[Solver], Field(min_length=1)] = [Solver.solve]
    tol: Annotated[Number, Field(gt=0)] | None = None
    max_iterations: PositiveInt | None = None
    keep_values: bool = True
    chunk_size: PositiveInt | None = None
    show: dict[str, Any] = {}

    @pydantic.field_validator("axes", "show", mode="before")
    @classmethod
    def _plain_solver_axes(cls, table: Any) -> Any:
        for name in ("gamma", "temperature", "horizon"):
            if isinstance(table, dict) and name not in table:
                table = {name if plain_name(key) == name else key: x for key, x in table.items()}
        return table

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        gammas = ("gamma" in self.axes) + (self.gamma is not None)
        if gammas > 1 or not (gammas or self.average or self.horizon or "horizon" in self.axes):
            raise ValueError(
                "give gamma once: under [axes], or as one number above the first table. Or give "
                "a horizon, or average = true"
            )
        if twice := self.axes.keys() & self.parameters.keys():
            raise ValueError(f"{min(twice)} is under both [axes] and [parameters]")
        if stray := set(map(plain_name, self.show)) - set(map(plain_name, self.axes)):
            raise ValueError(f"show.{min(stray)} is not an axis")
        if len(set(self.solvers)) < len(self.solvers):
            raise ValueError("solvers names a solver twice")
        self._check_randomness()
        axes = {plain_name(name): axis for name, axis in self.settings.axes.items()}
        for name, entry in self.show.items():
            if axes[plain_name(name)].dtype != object and not _is_number(entry):
                raise ValueError(f"show.{name} must be a number, found {entry!r}")
        for gamma in self.gammas.tolist():
            if not _is_number(gamma) or not 0 <= gamma <= 1:
                raise ValueError(f"gamma must be in [0, 1], found {gamma!r}")
        if self.temperature is not None:
            self.check_temperatures(np.array([self.temperature]), is_axis=False)
        _ = self.settings.shape  # It refuses too many settings, and axes of unequal lengths.
        return self

    def _check_randomness(self) -> None:
        if self.samples is not None:
            if self.product and "product" in self.model_fields_set:
                raise ValueError("samples draws settings at random, so product cannot be true")
            return
        if "seed" in self.model_fields_set:
            raise ValueError("seed is for samples; a model's own seed goes under [parameters]")
        for name, axis in self.axes.items():
            if isinstance(axis, Range) and axis.count is None:
                raise ValueError(f"missing key axes.{name}.count, or samples for random settings")

    def check_temperatures(self, temperatures: np.ndarray, *, is_axis: bool = True) -> None:
        """Refuse temperatures that no solver takes."""
        if is_axis and self.temperature is not None:
            raise ValueError("give temperature once: under [axes], or above the first table")
        for temperature in temperatures.tolist():
            if not _is_number(temperature) or temperature <= 0:
                raise ValueError(f"temperature must be positive, found {temperature!r}")
        is_endless = not (self.average or self.horizon or "horizon" in self.axes)
        if is_endless and self.gammas.max() == 1:
            raise ValueError("a temperature needs gamma below 1")

    @functools.cached_property
    def settings(self) -> Settings:
        """The settings to solve."""

        def expand(name: str, axis: Range | list[Any]) -> np.ndarray:
            fractions = None
            if self.samples is not None:
                # An axis has a stream of its own, so more samples or axes keep the earlier draws.
                stream = np.random.default_rng([self.seed, *plain_name(name).encode()])
                fractions = stream.random(self.samples)
            if isinstance(axis, Range):
                return axis.values(fractions)
            entries = _pick(_as_array(axis), fractions)
            is_real = name in ("gamma", "temperature") and entries.dtype != object
            return entries.astype(float) if is_real else entries

        axes = {name: expand(name, axis) for name, axis in self.axes.items()}
        return Settings(axes, self.product and self.samples is None)

    @property
    def gammas(self) -> np.ndarray:
        """Every gamma that is solved for. It counts as 1 if none is given."""
        return self.settings.axes.get(
            "gamma", np.array([1.0 if self.gamma is None else self.gamma])
        )


def read_toml(path: Path, schema: type[Any]) -> Any:
    """Read and check a config. Every fault is named by its key."""
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except pydantic.ValidationError as error:
        raise ValueError(f"{path}: " + "; ".join(map(_describe_fault, error.errors()))) from None


def read_config(path: Path) -> SweepConfig:
    """Read a sweep config."""
    return read_toml(path, SweepConfig)


def _describe_fault(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if part not in ("range", "list"))
    if error["type"] == "extra_forbidden":
        keys = f" (a range takes {', '.join(Range.model_fields)})" * ("range" in error["loc"])
        return f"unknown key {key}{keys}"
    if error["type"] == "list_type" and error["loc"][0] == "axes":
        return (
            f"{key} must be a list or a range, found {error['input']!r}. One value goes above the "
            "first table, or under [parameters] if it is the model's"
        )
    if error["type"] == "missing":
        return f"missing key {key}"
    if error["type"] == "value_error":
        return f"{key}: " * bool(key) + str(error["ctx"]["error"])
    return f"{key}: {error['msg'].lower()}, found {error['input']!r}"
