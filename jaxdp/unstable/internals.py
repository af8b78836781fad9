"""The names that jaxdp takes from inside JAX.

`jax.extend` offers them too, but importing it empties the caches of `jit`, so that every jitted
function in the process would compile again.
"""

from contextlib import AbstractContextManager

from jax._src import core
from jax._src.core import Jaxpr, Literal, Primitive, Var, jaxprs_in_params
from jax._src.interpreters.partial_eval import dce_jaxpr

# Newer versions of JAX have merged the two kinds of jaxpr.
ClosedJaxpr = Jaxpr if hasattr(Jaxpr, "consts") else core.ClosedJaxpr  # type: ignore

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "Var",
    "dce_jaxpr",
    "eagerly",
    "jaxprs_in_params",
]


def eagerly() -> AbstractContextManager[None]:
    """A context in which work on concrete arrays is done at once, even under a caller's `jit`."""
    return core.eval_context()
