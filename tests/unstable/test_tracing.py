"""A trace is equal to another exactly when it computes the same."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdp.unstable.content import Content
from jaxdp.unstable.internals import Jaxpr, Literal
from jaxdp.unstable.jaxprs import copy_arrays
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


def test_an_error_names_the_users_function_and_its_argument():
    def restock(shelf):
        return 3 if shelf < 1 else 0

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"restock at .* argument shelf"):
        trace(restock, 1.0)


def test_common_operations_trace_alike_each_time():
    assert trace(common_operations, 1.0).program == trace(common_operations, 1.0).program


def test_the_order_of_operands_and_the_structure_of_results_count():
    functions = lambda x, y: [x - y], lambda x, y: [y - x], lambda x, y: {"a": x - y}
    assert len({trace(function, 1.0, 2.0).program for function in functions}) == 3


def test_a_callback_is_known_by_identity_and_has_no_lasting_digest():
    def times(c):
        return lambda x: x * c

    double = times(2)
    first, again, other = (trace(calling(host), 1.0) for host in (double, double, times(3)))
    assert first.program == again.program != other.program
    assert digest(first) != digest(again)


SETTINGS = {"scale": 1.0}


def scaled(x):
    return x * SETTINGS["scale"]


def scaled_step(*carried):
    return scaled(carried[-1])


def scan_step(x, _):
    return scaled(x), None


def while_step(carried):
    return False, scaled(carried[1])


def goes_on(carried):
    return carried[0]


rematerialised = jax.checkpoint(scaled)
with_rule = jax.custom_jvp(scaled)
with_rule.defjvps(lambda change, *_: change)
with_backward_rule = jax.custom_vjp(scaled)
with_backward_rule.defvjp(lambda x: (x, None), lambda _, change: (change,))

BEHIND = {
    "cond": lambda x: lax.cond(x > 0, scaled, jnp.sin, x),
    "batched cond": lambda x: jax.vmap(BEHIND["cond"])(x[None])[0],
    "switch": lambda x: lax.switch(jnp.int32(x), [jnp.sin, scaled], x),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [scaled, 0.0]),
    "checkpoint": rematerialised,
    "scan": lambda x: lax.scan(scan_step, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, scaled_step, x),
    "traced fori_loop": lambda x: lax.fori_loop(0, jnp.int32(x), scaled_step, x),
    "while_loop": lambda x: lax.while_loop(goes_on, while_step, (x > 0, x))[1],
    "map": lambda x: lax.map(scaled, x[None])[0],
    "custom_jvp": with_rule,
    "custom_vjp": with_backward_rule,
    "a trace in a loop": lambda x: lax.map(lambda y: trace(BEHIND["cond"], y)(y), x[None])[0],
}


@pytest.mark.parametrize("name", BEHIND)
def test_a_changed_global_is_seen_behind_control_flow(name, monkeypatch):
    jax.make_jaxpr(BEHIND[name])(1.0)  # The user's own use fills JAX's caches.
    before = trace(BEHIND[name], 1.0)
    assert trace(BEHIND[name], 1.0).program == before.program
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    after = trace(BEHIND[name], 1.0)
    assert jax.jit(lambda x: (before(x), after(x)))(1.0) == (1, 3)


def test_jitted_functions_are_traced_once_and_the_users_own_loops_stay_cached():
    calls = []
    helper = jax.jit(lambda x: calls.append("helper") or x + 1)

    def body(x, _):
        return calls.append("body") or x, None

    for _ in range(3):
        jax.make_jaxpr(lambda x: lax.scan(body, x, length=2))(1.0)
        trace(lambda x: BEHIND["cond"](helper(x)), 1.0)
    assert calls == ["body", "helper"]


def test_tracing_again_and_again_leaves_no_jaxprs_behind():
    def count_after(traces):
        for _ in range(traces):
            trace(lambda x: BEHIND["cond"](jnp.where(x > 0, jnp.clip(x, 0, 1), x)), 1.0)
        gc.collect()
        return sum(isinstance(x, Jaxpr) for x in gc.get_objects())

    assert count_after(2) >= count_after(10)


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: lax.cond(x > 0, f, f, x)]
)
def test_arrays_captured_inside_a_call_are_copied(wrap):
    table, scalar = np.ones(64), np.array(2.0)
    function = wrap(lambda x: (x * table).sum() * scalar)
    traced = trace(function, 1.0)
    table[:], scalar[...] = 0, 0
    assert jax.jit(traced)(1.0) == 128


def test_copying_and_hashing_leave_the_jaxpr_as_it_was():
    scalar = np.array(2.0)
    jaxpr = jax.make_jaxpr(lambda x: x * scalar)(1.0)
    (literal,) = (x for e in jaxpr.eqns for x in e.invars if isinstance(x, Literal))
    before = literal.val
    assert Content.of(copy_arrays(jaxpr)) == Content.of(jaxpr)
    assert literal.val is before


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


def common_operations(x):
    table = jnp.sort(jnp.arange(4.0).at[1].add(x).at[2].max(x)).cumsum()
    chance = jax.scipy.stats.poisson.pmf(table, x) @ jax.nn.softmax(table)
    solved = jnp.linalg.solve(jnp.eye(4) * x, table)
    return chance, solved[table.argmax()], jnp.searchsorted(table, x), jnp.convolve(table, table)


def digests():
    functions = [*(make(0.1) for make in FAMILIES.values()), *BEHIND.values(), common_operations]
    return [digest(trace(function, 1.0)) for function in functions]


def test_digests_are_the_same_in_another_process():
    script = (
        "import jax; jax.config.update('jax_enable_x64', True);"
        "from tests.unstable.test_tracing import digests; print(*digests())"
    )
    there = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.split() == digests()
