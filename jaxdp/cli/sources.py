"""From the name of a model to the model."""

import dataclasses
import difflib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdp
from jaxdp.cli.display import say
from jaxdp.cli.names import plain_name
from jaxdp.core.checks import MAX_STATES, is_traced
from jaxdp.files.labelled import Labelled, transitions_of


class Source(NamedTuple):
    """A named way to make a model from parameters."""

    name: str
    make: Callable[..., Any]
    is_file: bool = False

    def takes(self, name: str) -> bool:
        """Whether the model may have a parameter of this name."""
        parameters = inspect.signature(self.make).parameters.values()
        if self.name.startswith(("gym:", "gymnax:")):
            return False
        return any(p.kind == p.VAR_KEYWORD or plain_name(p.name) == name for p in parameters)

    def build(self, parameters: dict[str, Any]) -> Labelled:
        """The model for these parameters, which may be traced."""
        signature = inspect.signature(self.make)
        spelled = {plain_name(name): name for name in signature.parameters}
        arguments = {
            k if k in signature.parameters else spelled.get(plain_name(k), k): x
            for k, x in parameters.items()
        }
        if len(arguments) < len(parameters):
            raise ValueError(
                f"a parameter is given twice, in different spellings, among {list(parameters)}"
            )
        try:
            signature.bind(**arguments)
        except TypeError as error:
            known = ", ".join(signature.parameters) or "none"
            raise ValueError(f"{self.name} {error}; its parameters are: {known}") from None
        made = self.make(**arguments)
        if not isinstance(made, jaxdp.MDP | Labelled):
            raise ValueError(f"{self.name} must return a jaxdp model, found {type(made).__name__}")
        return made if isinstance(made, Labelled) else Labelled.by_number(made)


def find_source(name: str, folder: Path) -> Source:
    """A built-in name, `gym:ID`, `gymnax:ID`, a file or `module:function`, first in `folder`."""
    if plain_name(name) in jaxdp.envs.__all__:
        return Source(plain_name(name), getattr(jaxdp.envs, plain_name(name)))
    if name.startswith("gym:"):
        return Source(name, lambda **options: _gymnasium(name.removeprefix("gym:"), options))
    if name.startswith("gymnax:"):
        return Source(name, lambda **options: _gymnax(name.removeprefix("gymnax:"), options))
    if (path := _find_file(name, folder)).is_file():
        return Source(name, functools.partial(_load, path, folder), is_file=True)
    module, _, function = name.rpartition(":")
    if module and function.isidentifier():
        return Source(name, _imported(module, function, folder))
    close = difflib.get_close_matches(plain_name(name), jaxdp.envs.__all__, n=1)
    hint = f"did you mean {close[0]}?" if close else "`jaxdp models` lists the built-in ones"
    raise ValueError(f"there is no file or model {name!r}; {hint}")


def _find_file(name: str, folder: Path) -> Path:
    beside = folder / Path(name).expanduser()
    return beside if beside.is_file() else Path(name)


def _load(
    path: Path,
    folder: Path,
    *,
    rewards: str | None = None,
    pay_terminal: bool | None = None,
    max_states: int = MAX_STATES,
) -> Labelled:
    other = None if rewards is None else _find_file(str(rewards), folder)
    return jaxdp.load(path, rewards=other, pay_terminal=pay_terminal, max_states=max_states)


def _imported(module: str, function: str, folder: Path) -> Callable[..., Any]:
    folders = [folder, Path()]
    if module.endswith(".py"):
        folders, module = [(base / module).parent for base in folders], Path(module).stem
    sys.path[:0] = [str(base.resolve()) for base in folders]
    try:
        found = getattr(importlib.import_module(module), function, None)
    except (ImportError, SyntaxError) as error:
        raise ValueError(f"cannot import {module}: {error}") from None
    if not callable(found):
        raise ValueError(f"{module} has no function {function}")
    return found


def _import_library(library: str, model: str, options: dict[str, Any]) -> Any:
    """The optional library that makes this model. None of them takes traced options."""
    if is_traced(options):
        raise ValueError(f"the options of {model} cannot be traced")
    try:
        return importlib.import_module(library)
    except ImportError:
        raise ValueError(f"{model} needs {library}: pip install {library}") from None


def _gymnasium(identifier: str, options: dict[str, Any]) -> jaxdp.MDP:
    gymnasium = _import_library("gymnasium", f"gym:{identifier}", options)
    try:
        env = gymnasium.make(identifier, **options)
    except (gymnasium.error.Error, TypeError, KeyError) as error:
        raise ValueError(f"Gymnasium cannot make {identifier}: {error}") from None
    return jaxdp.from_gymnasium(env)


def _gymnax(identifier: str, options: dict[str, Any]) -> jaxdp.MDP:
    """Options go to the search, to the environment's parameters, or else to `gymnax.make`."""
    with jax.enable_x64(False):  # Some environments run only so.
        gymnax = _import_library("gymnax", f"gymnax:{identifier}", options)
        search = {x: options.pop(x) for x in ("samples", "seed", "max_states") if x in options}
        try:
            known = [field.name for field in dataclasses.fields(gymnax.make(identifier)[1])]
            changes = {name: options.pop(name) for name in known if name in options}
            env, params = gymnax.make(identifier, **options)
        except (ValueError, TypeError) as error:
            raise ValueError(f"gymnax cannot make {identifier}: {error}") from None
        found = jaxdp.explore_gymnax(env, params.replace(**changes), **search)
        state, action, after, chances, rewards, done = transitions_of(found.mdp)
    for note in found.notes:
        say(note, to_stderr=True)
    start, chances, rewards = (np.asarray(x, float) for x in (found.mdp.start, chances, rewards))
    return jaxdp.from_transitions(state, action, after, chances, rewards, done=done, start=start)
