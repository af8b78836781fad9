"""Finding out whether a traced function's results depend on the random numbers that it draws.

Many simulators draw numbers that they then ignore, such as the next episode's start, so it is not
enough to see a draw in the program. The program is run with other draws in place of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.unstable.internals import Literal, jaxprs_in_params
from jaxdp.unstable.tracing import Traced

TRIALS = 32
"""Each trial makes a third of the draws as low as they can be, and a third as high, so that even
the rarest side of a threshold is missed with a chance of only (2/3)^32, two in a million."""


def draws(jaxpr: Any) -> bool:
    """Whether a program uses `jax.random` anywhere."""
    return any(map(_draws, jaxpr.eqns))


def _draws(equation: Any) -> bool:
    is_random = equation.primitive.name.startswith(("random_", "threefry"))
    return is_random or any(map(draws, jaxprs_in_params(equation.params)))


def is_key(x: Any) -> bool:
    """Whether this is an array of typed PRNG keys."""
    return jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def redrawn(traced: Traced, trial: Array, *args: Any) -> Any:
    """`traced(*args)` with the random numbers of this trial."""
    results = _run(traced.program.jaxpr, (), trial, *traced.captured, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(traced.program.outputs), results)


def _run(jaxpr: Any, constants: Any, trial: Array, *args: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(variables: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        run = _redraw if _draws(equation) else _bind
        values.update(
            zip(equation.outvars, run(equation, trial, read(equation.invars)), strict=True)
        )
    return read(jaxpr.outvars)


def _bind(equation: Any, _: Array, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _redraw(equation: Any, trial: Array, inputs: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params

    def inlined(closed: Any) -> Any:
        return lambda *args: _run(closed.jaxpr, closed.consts, trial, *args)

    if name == "jit":
        return inlined(params["jaxpr"])(*inputs)
    if name == "cond":
        return lax.switch(inputs[0], list(map(inlined, params["branches"])), *inputs[1:])
    if not name.startswith("random_") and not any(map(is_key, inputs)):
        raise ValueError(
            f"step draws random numbers inside `{name}`, where it cannot be checked whether they "
            "matter. Draw them outside it, or pass check_keys=False if you know that they do not"
        )
    inputs = [_folded(x, trial) if is_key(x) else x for x in inputs]
    results = _bind(equation, trial, inputs)
    if name != "random_bits":
        return results
    (bits,) = results
    # The bits were drawn evenly, so their remainder chooses evenly among the three.
    highest = np.array(np.iinfo(bits.dtype).max, bits.dtype)
    return [jnp.where(bits % 3 == 0, 0, jnp.where(bits % 3 == 1, highest, bits))]


def _folded(keys: Array, trial: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), trial).reshape(keys.shape)
