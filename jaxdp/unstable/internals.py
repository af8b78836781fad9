"""The names that jaxdp takes from inside JAX.

`jax.extend` offers them too, but importing it empties the caches of `jit`, so that every jitted
function in the process would compile again.
"""

from jax._src import core
from jax._src.core import Jaxpr, Literal, Primitive, Var, jaxprs_in_params

# Newer versions of JAX have merged the two kinds of jaxpr.
ClosedJaxpr = Jaxpr if hasattr(Jaxpr, "consts") else core.ClosedJaxpr  # type: ignore

__all__ = ["ClosedJaxpr", "Jaxpr", "Literal", "Primitive", "Var", "jaxprs_in_params"]
