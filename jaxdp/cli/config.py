"""Sweep configs."""

import enum
import functools
import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, FiniteFloat, PositiveInt

import jaxdp


class Solver(enum.StrEnum):
    """The solvers that the command can run."""

    solve = enum.auto()
    value_iteration = enum.auto()
    gauss_seidel = enum.auto()
    policy_iteration = enum.auto()
    modified_policy_iteration = enum.auto()

    @classmethod
    def _missing_(cls, value: object) -> "Solver | None":
        return cls.__members__.get(plain_name(str(value)))

    @property
    def function(self) -> Callable[..., jaxdp.Solution]:
        """The function of this name."""
        if self is Solver.gauss_seidel:
            return functools.partial(jaxdp.value_iteration, update="gauss_seidel")
        return getattr(jaxdp, self.value)


def plain_name(name: str) -> str:
    """A name without regard to case, dashes or spaces."""
    return "_".join(name.lower().replace("-", " ").split())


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


class Range(Strict):
    """Evenly spaced values, both ends included."""

    start: Number
    stop: Number
    count: Annotated[int, Field(strict=True, gt=0, le=10**7)]
    spacing: Literal["linear", "log"] = "linear"

    @pydantic.model_validator(mode="after")
    def _log_needs_one_sign(self) -> Self:
        if self.spacing == "log" and self.start * self.stop <= 0:
            raise ValueError("log spacing needs a start and a stop of one sign, and not 0")
        return self


Axis = Annotated[
    Annotated[Range, pydantic.Tag("range")]
    | Annotated[list[Number], Field(min_length=1), pydantic.Tag("list")],
    pydantic.Discriminator(lambda axis: "range" if isinstance(axis, dict | Range) else "list"),
]


class SweepConfig(Strict):
    """See docs/command.md."""

    model: str
    axes: Annotated[dict[str, Axis], Field(min_length=1)]
    parameters: dict[str, Any] = {}
    gamma: Number | None = None
    solvers: Annotated[list[Solver], Field(min_length=1)] = [Solver.solve]
    tol: Annotated[Number, Field(gt=0)] | None = None
    max_iterations: PositiveInt | None = None
    keep_values: bool = True
    chunk_size: PositiveInt | None = None
    show: dict[str, Number] = {}

    @pydantic.field_validator("axes", "show", mode="before")
    @classmethod
    def _plain_gamma(cls, table: Any) -> Any:
        if isinstance(table, dict) and "gamma" not in table:
            return {"gamma" if plain_name(key) == "gamma" else key: x for key, x in table.items()}
        return table

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if ("gamma" in self.axes) == (self.gamma is not None):
            raise ValueError(
                "give gamma once: under [axes], or as one number above the first table"
            )
        if twice := self.axes.keys() & self.parameters.keys():
            raise ValueError(f"{min(twice)} is under both [axes] and [parameters]")
        if stray := set(map(plain_name, self.show)) - set(map(plain_name, self.axes)):
            raise ValueError(f"show.{min(stray)} is not an axis")
        if len(set(self.solvers)) < len(self.solvers):
            raise ValueError("solvers names a solver twice")
        for gamma in self.gammas:
            if not 0 <= gamma <= 1:
                raise ValueError(f"gamma must be in [0, 1], found {gamma:g}")
        return self

    @functools.cached_property
    def values(self) -> dict[str, np.ndarray]:
        """Each axis as an array."""

        def expand(axis: Range | list[float]) -> np.ndarray:
            if not isinstance(axis, Range):
                return np.array(axis, float)
            space = np.geomspace if axis.spacing == "log" else np.linspace
            return space(axis.start, axis.stop, axis.count)

        return {name: expand(axis) for name, axis in self.axes.items()}

    @property
    def gammas(self) -> np.ndarray:
        """Every gamma that is solved for."""
        return self.values.get("gamma", np.array([self.gamma]))

    @property
    def size(self) -> int:
        """The number of settings."""
        return math.prod(map(len, self.values.values()))

    def setting(self, number: int) -> dict[str, float]:
        """The setting with this number, counting in C order."""
        places = np.unravel_index(number, tuple(map(len, self.values.values())))
        return {
            name: float(axis[i])
            for (name, axis), i in zip(self.values.items(), places, strict=True)
        }


def read_toml(path: Path, schema: type[Any]) -> Any:
    """Read and check a config. Every fault is named by its key."""
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except pydantic.ValidationError as error:
        raise ValueError(f"{path}: " + "; ".join(map(_fault, error.errors()))) from None


def read_config(path: Path) -> SweepConfig:
    """Read a sweep config."""
    return read_toml(path, SweepConfig)


def _fault(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if part not in ("range", "list"))
    if error["type"] == "extra_forbidden":
        return f"unknown key {key}"
    if error["type"] == "missing":
        return f"missing key {key}"
    if error["type"] == "value_error":
        return f"{key}: " * bool(key) + str(error["ctx"]["error"])
    return f"{key}: {error['msg'].lower()}, found {error['input']!r}"


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`NAME=VALUE` options. A value is TOML, or else plain text."""
    parameters = {}
    for assignment in assignments:
        name, equals, text = map(str.strip, assignment.partition("="))
        if not equals or not name:
            raise ValueError(f"--set takes NAME=VALUE, found {assignment!r}")
        try:
            toml = text.lower() if text in ("True", "False") else text
            parameters[name] = tomllib.loads(f"x = {toml}")["x"]
        except tomllib.TOMLDecodeError:
            parameters[name] = text
    return parameters
