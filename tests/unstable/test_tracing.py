"""A trace is equal to another exactly when it computes the same."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdp.unstable.tracing import digest, trace


def with_jvp(slope):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (function(xs[0]), slope * ts[0]))
    return function


def with_vjp(slope):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (function(x), None), lambda _, g: (slope * g,))
    return function


def with_inner_rule(slope):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (function(xs[0]), with_jvp(slope)(xs[0]) * ts[0]))
    return function


def in_a_table(c):
    table = np.zeros(5000)
    table[2500] = c
    return jax.jit(lambda x: (x * table).sum())


def calling(host):
    return lambda x: jax.pure_callback(host, jax.ShapeDtypeStruct((), x.dtype), x)


FAMILIES = {
    "literal": lambda c: lambda x: x * c,
    "branch": lambda c: lambda x: lax.cond(x > 0, lambda: x * c, lambda: x),
    "nested constant": in_a_table,
    "random": lambda c: lambda x: c * jax.nn.relu(x) * jax.random.uniform(jax.random.key(0)),
    "jvp": with_jvp,
    "vjp": with_vjp,
    "rule in a rule": with_inner_rule,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_last_bit_of_any_number_counts(name):
    first, again, other = (
        trace(FAMILIES[name](c), 1.0) for c in (0.1, 0.1, np.nextafter(0.1, 1).item())
    )
    assert first.program == again.program != other.program
    assert hash(first.program) == hash(again.program)
    assert digest(first) == digest(again) != digest(other)


def test_the_order_of_operands_and_the_structure_of_results_count():
    functions = lambda x, y: [x - y], lambda x, y: [y - x], lambda x, y: {"a": x - y}
    assert len({trace(function, 1.0, 2.0).program for function in functions}) == 3


def test_callbacks_are_told_apart():
    def times(c):
        return lambda x: x * c

    double = times(2)
    first, again, other = (trace(calling(host), 1.0) for host in (double, double, times(3)))
    assert first.program == again.program != other.program
    assert digest(first) == digest(trace(calling(times(2)), 1.0)) != digest(other)


def test_captured_arrays_are_copied_data(compilations):
    table, scalar = np.ones(64), np.array(2.0)
    run = jax.jit(lambda traced: traced(1.0))
    before = trace(lambda x: (x * table).sum() * scalar, 1.0)
    table[:] = 3
    after = trace(lambda x: (x * table).sum() * scalar, 1.0)
    scalar[...] = 0
    assert (run(before).item(), run(after).item(), len(compilations)) == (128, 384, 1)
    assert digest(before) != digest(after)


def test_captured_tracers_differentiate_and_do_not_leak():
    run = jax.jit(lambda traced: traced(3.0))
    with jax.checking_leaks():
        assert jax.grad(lambda c: run(trace(lambda x: x * c**2, 1.0)))(5.0) == 30


def test_a_custom_rule_still_applies():
    for make in (with_jvp, with_vjp):
        assert jax.grad(trace(make(7.0), 1.0))(1.0) == 7


def digests():
    functions = [*(make(0.1) for make in FAMILIES.values()), calling(np.sin), jnp.sin]
    return [digest(trace(function, 1.0)) for function in functions]


def test_digests_are_the_same_in_another_process():
    script = (
        "import jax; jax.config.update('jax_enable_x64', True);"
        "from tests.core.test_tracing import digests; print(*digests())"
    )
    there = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.split() == digests()
