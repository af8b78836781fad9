"""The walker must follow each of JAX's ways to nest one jaxpr in another."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxdp.unstable import jaxprs
from jaxdp.unstable.internals import eagerly


def pair(x, y):
    return jnp.sin(x), y + 1


NESTINGS = {
    "jit": jax.jit(pair),
    "checkpoint": jax.checkpoint(pair),
    "cond": lambda x, y: lax.cond(y > 0, pair, lambda x, y: (x, y), x, y),
    "scan": lambda x, y: lax.scan(lambda c, _: (pair(*c), None), (x, y), length=2)[0],
    "scan with constants and slices": lambda x, y: lax.scan(
        lambda c, z: (c + jnp.sin(x), z), 0 * y, jnp.stack([y, y])
    ),
    "while": lambda x, y: lax.while_loop(lambda c: c[1] < 2 * y, lambda c: pair(*c), (x, y)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_dependence_is_followed_output_by_output(nesting):
    jaxpr = jax.make_jaxpr(NESTINGS[nesting])(1.0, 2.0)
    assert jaxprs.dependent_outputs(jaxpr, [True, False]) == [True, False]
    reached = [e.primitive.name for e, _ in jaxprs.dependent_equations(jaxpr, [True, False])]
    assert reached.count("sin") == 1
    assert "sin" in [e.primitive.name for e in jaxprs.equations(jaxpr)]


@pytest.mark.parametrize("nesting", ["cond", "while"])
def test_what_steers_a_branch_or_a_loop_reaches_every_output(nesting):
    jaxpr = jax.make_jaxpr(NESTINGS[nesting])(1.0, 2.0)
    assert jaxprs.dependent_outputs(jaxpr, [False, True]) == [True, True]


def test_dependence_that_takes_several_rounds_of_a_loop_is_found():
    def shift(*carried):
        return lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], c[2], c[3]), carried)

    jaxpr = jax.make_jaxpr(shift)(1.0, 2.0, 3.0, 4.0)
    assert jaxprs.dependent_outputs(jaxpr, [False, False, True, False]) == [True, True, True, False]


def test_an_input_that_only_a_derivative_rule_reads_counts():
    first = jax.custom_jvp(lambda x, y: x)
    first.defjvp(lambda point, change: (point[0], change[0] * point[1]))
    jaxpr = jax.make_jaxpr(first)(1.0, 2.0)
    assert jaxprs.called(jaxpr.eqns[0]) is not None
    assert jaxprs.dependent_outputs(jaxpr, [False, True]) == [True]


def test_evaluation_can_replace_an_equation_inside_a_call():
    def apply(equation, inputs):
        if (body := jaxprs.called(equation)) is not None:
            return jaxprs.evaluate(body, inputs, apply)
        return inputs if equation.primitive.name == "sin" else jaxprs.bind(equation, inputs)

    table = jnp.array([10.0, 20.0])
    jaxpr = jax.make_jaxpr(lambda x: jax.checkpoint(jax.jit(pair))(x * table, x))(2.0)
    assert [x.tolist() for x in jaxprs.evaluate(jaxpr, [2.0], apply)] == [[20, 40], 3]


def test_pruning_drops_unused_work_and_keeps_the_inputs():
    pruned = jaxprs.prune(jax.make_jaxpr(lambda x, y: pair(x, y)[1])(1.0, 2.0).jaxpr)
    assert [e.primitive.name for e in pruned.eqns] == ["add"]
    assert len(pruned.invars) == 2


def test_eager_work_is_concrete_under_jit():
    def constant(x):
        with eagerly():
            return int(jnp.arange(4).sum())

    assert jax.eval_shape(lambda x: jnp.zeros(constant(x)), 1.0).shape == (6,)
