"""The names that the command takes. Options are parsed with these, before JAX is imported."""

import enum
import functools
import tomllib
from collections.abc import Callable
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
