"""Exact dynamic programming for finite Markov decision processes, as pure JAX functions."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdp import plot as plot
    from jaxdp._api import *  # noqa: F403
else:
    # Nothing is loaded until it is used, so the command can answer --help without importing JAX.

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and importlib.util.find_spec(f"jaxdp.{name}"):
            return importlib.import_module(f"jaxdp.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("jaxdp._api")
            if name in (*api.__all__, "__all__"):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'jaxdp' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
