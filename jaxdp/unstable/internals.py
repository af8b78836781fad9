"""The names that jaxdp takes from inside JAX.

`jax.extend` offers some of them too, but importing it empties the caches of `jit`, so that every
jitted function in the process would compile again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import ad_checkpoint, core
from jax._src.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax._src.interpreters import partial_eval
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax._src.numpy import lax_numpy

from jaxdp.core.checks import is_traced

# Newer versions of JAX have merged the two kinds of jaxpr.
ClosedJaxpr = Jaxpr if hasattr(Jaxpr, "consts") else core.ClosedJaxpr  # type: ignore

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "Var",
    "dce_jaxpr",
    "jaxprs_in_params",
]

_AXIS = "jaxdp"
"""The name of an axis that nothing uses. Axis names are part of the key of every cached trace."""
_TRACE_CACHES: tuple[Any, ...] = partial_eval.trace_to_jaxpr, ad_checkpoint._trace_to_jaxpr
"""Where `cond`, `switch`, the loops and `checkpoint` keep the traces of their functions."""


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """A context in which work on concrete arrays is done at once, even under a caller's `jit`."""
    axes = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env)  # The work then shares what eager calls compile.
    try:
        with core.eval_context():
            yield
    finally:
        core.trace_ctx.set_axis_env(axes)


def fetch(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in NumPy unless those are traced, even under a caller's `jit`."""
    if is_traced(arguments):
        return function(*arguments)
    with eagerly():
        return jax.device_get(function(*arguments))


@contextlib.contextmanager
def fresh_control_flow() -> Iterator[None]:
    """A context in which the branches and loop bodies given to JAX are traced again.

    JAX recognises such a function by its identity, and so misses a global that has changed. Traces
    made here are filed under an axis name of their own, and are forgotten on leaving. Those of
    jitted functions are kept. A new name for each call would be simpler, but JAX would then trace
    every `jnp` function again each time, and never free those traces.
    """
    before = [cache.cache_info().misses for cache in _TRACE_CACHES]
    try:
        with core.extend_axis_env_nd([(_AXIS, 1)]):
            yield
    finally:
        for cache, misses in zip(_TRACE_CACHES, before, strict=True):
            if cache.cache_info().misses != misses:
                _forget_control_flow(cache)


def _forget_control_flow(cache: Any) -> None:
    """Forget the functions that were traced under our axis name, for anything but `jit`."""
    for reference, context, arguments, _ in cache.cache_keys():
        (purpose,) = (x for x in arguments if isinstance(x, core.DebugInfo))
        # `jnp.piecewise` takes branches too, and hands them to a jitted function of its own.
        is_piecewise = purpose.func_src_info.startswith("_piecewise ")
        if purpose.traced_for == "jit" and not is_piecewise:
            continue
        (axes,) = (x for x in context if isinstance(x, core.AxisEnv))
        if axes.axis_exists(_AXIS) and (function := reference()) is not None:
            cache.evict_weakref(function)
            if is_piecewise:
                lax_numpy._piecewise.clear_cache()  # type: ignore[attr-defined]
