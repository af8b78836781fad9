"""Large systems that mix slowly, by sparse elimination on the host. See `jaxdp.linear.on_host`."""

import importlib
from typing import Any

import jax.numpy as jnp

from jaxdp.linear.base import Request, Solved
from jaxdp.unstable import host


def _solve(*arguments: Any) -> tuple[Any, bool, int]:
    # SciPy takes as long to import as a small solve takes to compile, and few calls need it.
    return importlib.import_module("jaxdp.linear.on_host.solver").solve(*arguments)


def sparse_elimination(request: Request, *, transpose: bool) -> Solved:
    """Declines, with `ok` false, if the factors would cost more than `request.effort`."""
    system = request.system
    matrix = system.chain.entries(), system.discount.gamma, system.leak
    like = system.rewards, jnp.bool_(False), jnp.int32(0)
    task = system.rewards, jnp.bool_(transpose), request.effort
    x, ok, sweeps = host.call(_solve, like, *matrix, *task)
    return Solved(x, ok & jnp.isfinite(x).all(), sweeps)
