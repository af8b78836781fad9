"""The words that the command reads and prints. Options are parsed before JAX is imported."""

import enum
import functools
import json
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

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
    def function(self) -> "Callable[..., jaxdp.Solution]":
        """The function of this name."""
        if self is Solver.gauss_seidel:
            return functools.partial(jaxdp.value_iteration, update="gauss_seidel")
        return getattr(jaxdp, self.value)


def plain_name(name: str) -> str:
    """A name without regard to case, dashes or spaces."""
    return "_".join(name.lower().replace("-", " ").split())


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


def as_text(entry: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return entry if isinstance(entry, str) else json.dumps(entry, ensure_ascii=False, default=str)


def spell_setting(setting: Mapping[str, Any]) -> str:
    """A setting in words."""
    return ", ".join(f"{name} = {spell_entry(x)}" for name, x in setting.items())


def spell_entry(entry: Any) -> str:
    """One entry of an axis, on one line. Ten digits keep a gamma near 1 from reading as 1."""
    if isinstance(entry, float):
        return f"{entry:.10g}" if 0 < abs(1 - entry) < 1e-3 else f"{entry:g}"
    return "/".join(as_text(entry).strip().splitlines())
