"""Running a traced function with only some rare stages of its solvers. See `core.stages`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from jaxdp.unstable import stages
from jaxdp.unstable.internals import Literal, jaxprs_in_params

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
"""The primitives that only call a jaxpr, and its parameter. A solver inside any other, such as a
loop, has no way to report what it missed, and so keeps all its stages."""


def run_with(compiled: int, jaxpr: Any, arguments: Sequence[Any]) -> tuple[list[Any], Array]:
    """The results of a jaxpr with no constants, and the stages that its solvers missed."""
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    missed = [np.int32(stages.NONE)]

    def run(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            primitive, inputs = equation.primitive, list(map(read, equation.invars))
            if primitive is stages.primitive:
                call = equation.params["call"]._replace(compiled=compiled)
                outputs = primitive.bind(*inputs, call=call)
                missed.append(outputs[-1])
            elif primitive.name in _CALLS and _has_solver(equation):
                called = equation.params[_CALLS[primitive.name]]
                outputs = run(called.jaxpr, [*called.consts, *inputs])
            else:
                with equation.ctx.manager:
                    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            outputs = outputs if primitive.multiple_results else [outputs]
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    results = run(pruned, arguments)
    return results, jax.tree.reduce(jax.numpy.bitwise_or, missed)


def _has_solver(equation: Any) -> bool:
    inner = jaxprs_in_params(equation.params)
    return equation.primitive is stages.primitive or any(
        _has_solver(each) for jaxpr in inner for each in jaxpr.eqns
    )
