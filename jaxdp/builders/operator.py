"""A model from the function that takes its expectations."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import check_not_empty, check_switch
from jaxdp.builders.dead_ends import end_rows, mark
from jaxdp.builders.rows import Given, Padded, Wording, check_rows
from jaxdp.builders.steps import Names
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
)
from jaxdp.core.device import is_cpu
from jaxdp.core.reductions import roundoff
from jaxdp.models.operator import Operator, OperatorMDP
from jaxdp.models.step import Space
from jaxdp.textbook.model import MDP
from jaxdp.unstable import linear_maps
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import eagerly
from jaxdp.unstable.tracing import snapshot, trace

EXACT_WORK = 2**24
"""Every weight is checked if that takes at most this many multiply-adds, a few milliseconds."""
_DENSITIES = (1 / 2, 1 / 8, 1 / 64)
"""The share of the states in each random probe. A long row shows its signs only to a sparse one."""
_AMPLITUDE = -(2.0**20)
"""A probe holds this in its states. It is far from the value of 1 that measures the rows' sums."""
_NOT_LINEAR = (
    "expect must be linear in value: a weighted sum of its entries, with weights that do not "
    "depend on it. Put constants in rewards, and leave the maximum to the solver"
)


def operator_mdp(
    expect: Callable[[Any, Array], Array],
    params: Any = None,
    *,
    rewards: Input,
    action_mask: Input = None,
    terminal: Input = None,
    dead_ends: bool = False,
    start: Input = None,
    may_end: bool = False,
    max_terms: int | None = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from its expectation, for a structure that is a few array operations.

    Solvers use only `expect` and its transpose, in the memory of a few `[S, A]` tables. Results are
    flat, with the states in C order. Whatever needs single transitions, such as sampling, pays one
    call for each state and action. The function is traced as in `function_mdp`.

    Linearity and the sum of each row are always checked. Every weight's sign is checked if S calls
    take at most 2^24 multiply-adds. A larger model gets four probes, which can miss a negative
    weight in a few rows. The error bound assumes that `expect` rounds as a sum of `max_terms`
    products does.

    Args:
        expect: `expect(params, value)` takes a value of the states' shape, and returns
            `E[value(s')]` as `[*states, A]`. It must be linear, with no negative weight, and finite
            even for unavailable actions. Rows are scaled to sum to 1.
        params: a pytree of numbers. Put here whatever is swept or differentiated.
        rewards: `[*states, A]`, which sets the shape of the states. `-inf` marks an action
            unavailable.
        action_mask: boolean `[*states, A]`, true where an action is available.
        terminal: boolean, of the states' shape: the states that are worth exactly 0.
        dead_ends: as in `dense_mdp`.
        start: a distribution, one state's number or its coordinates; by default state 0.
        may_end: whether what a row lacks of 1 is its chance of ending.
        max_terms: the most terms that are added up for one result, over all the sums on its way.
            By default it is read from the trace, where a scatter counts as S.
        max_states: larger models are refused.

    >>> def drift(p, value):  # Action 0 stays. Action 1 moves up with chance p.
    ...     return jnp.stack([value, (1 - p) * value + p * jnp.roll(value, -1)], -1)
    >>> ring = jaxdp.operator_mdp(drift, 0.5, rewards=[[0.0, 0.0], [3.0, 0.0]])
    >>> ring
    OperatorMDP(2 states, 2 actions, float64)
    >>> jaxdp.solve(ring, 0.5).value.round(6).tolist()
    [2.0, 6.0]
    """
    checks, dtype = Checks(), precision(params, rewards)
    rewards = as_array("rewards", rewards, dtype)
    if rewards.ndim < 2:
        raise ValueError(f"rewards must have shape [*states, A], found {rewards.shape}")
    check_not_empty("rewards", rewards.shape)
    states, count = rewards.shape[:-1], math.prod(rewards.shape[:-1])
    check_size(count, max_states)
    mask = checks.flags("action_mask", action_mask, "[*states, A]", rewards.shape, default=True)
    terminal = checks.flags("terminal", terminal, "[*states]", states, default=False)
    start = checks.start(start, states, dtype)

    operator = _trace_operator(expect, params, rewards.shape, dtype)
    terms, work, *_ = linear_maps.measure(operator.function.program)
    terms = terms if max_terms is None else check_count("max_terms", max_terms)
    work = max(work, rewards.size)
    with contextlib.nullcontext() if is_traced(operator) else eagerly():
        probed = _probe(operator, terms=terms, is_exact=count * work <= EXACT_WORK)
    sums, faults = (as_array("expect", x) for x in probed)
    mass, faults = (
        namespace(x).broadcast_to(x, rewards.shape).reshape(count, -1) for x in (sums, faults)
    )

    def describe(state: int, action: int | None = None) -> str:
        name = Names().state(Space(states if len(states) > 1 else count), state)
        return name if action is None else f"{name}, action {action}"

    given = Given(
        mass[..., None], rewards.reshape(count, -1), terminal.ravel(), mask.reshape(count, -1)
    )
    given, is_dead = end_rows(dead_ends, _Summed(terms), given)
    _check_faults(checks, given, faults, describe)
    advice = (
        ". Leave the discount out of expect, since the solver applies it. If what a row lacks is "
        "its chance of ending, pass may_end=True"
    )
    rows = check_rows(
        checks,
        _Summed(terms),
        given,
        Wording("the weights of expect", describe=describe, if_short=advice),
        num_states=count,
        may_end=check_switch("may_end", may_end),
    )
    if may_end:  # What a row lacks is not made up.
        sums = (mass + rows.ending).reshape(rewards.shape)
    xp, is_whole = namespace(sums), sums > 1 / 2  # Only a row that is not used can be far from 1.
    scale = xp.where(is_whole, 1 / xp.where(is_whole, sums, 1), 0)
    tables = start, rows.terminal, checks.valid, rows.rewards, rows.ending
    return mark(on_device(OperatorMDP(*tables, operator, scale, terms, work)), is_dead)


class _Summed(Padded):
    """Rows of `length` terms, of which only the sums are known: entries `[S, A, 1]`."""

    def tally(self, probabilities: Input) -> tuple[Input, Input]:
        return probabilities[..., 0], np.int32(self.length)


def _trace_operator(expect: Any, params: Any, shape: tuple[int, ...], dtype: np.dtype) -> Operator:
    """Trace the function, and refuse what the trace alone shows to be wrong."""
    params = on_device(snapshot(params))
    # A GPU would multiply float32 with a 10-bit mantissa.
    with contextlib.nullcontext() if is_cpu() else jax.default_matmul_precision("highest"):
        function = trace(expect, params, jax.ShapeDtypeStruct(shape[:-1], dtype))
    result = function.program.outputs
    if getattr(result, "shape", None) != shape:
        raise ValueError(
            f"expect must return one array of the shape of rewards, [*states, A] = {shape}, "
            f"found {getattr(result, 'shape', type(result).__name__)}"
        )
    if not jnp.issubdtype(result.dtype, jnp.floating) or result.dtype.itemsize < dtype.itemsize:
        raise ValueError(f"expect must return {dtype}, as the model does, found {result.dtype}")
    if not linear_maps.is_linear(function.program):
        on_finite_values = functools.partial(linear_maps.without_nan_tests, function)
        function = trace(on_finite_values, params, jax.ShapeDtypeStruct(shape[:-1], dtype))
    if not linear_maps.is_linear(function.program):
        raise ValueError(_NOT_LINEAR)
    *_, primitives, types = linear_maps.measure(function.program)
    for kind in types:
        if jnp.issubdtype(kind, jnp.floating) and kind.itemsize < dtype.itemsize:
            raise ValueError(f"expect rounds the value to {kind}, but the model is {dtype}")
    if "fft" in primitives:
        raise ValueError(
            "expect uses a Fourier transform, whose rounding gives weight to transitions that "
            "cannot happen. Use jnp.convolve or a matrix"
        )
    if "while" in primitives:
        raise ValueError(
            "expect has a loop of unknown length, which JAX cannot transpose. Use lax.scan, or "
            "lax.fori_loop with fixed bounds"
        )
    return Operator(function, params)


class _Fault:
    """What the probes can find in a row. A higher number hides a lower one."""

    NONE, NEGATIVE, NOT_LINEAR, NOT_FINITE = range(4)


@compiled
def _probe(operator: Operator, *, terms: int, is_exact: bool) -> tuple[Array, Array]:
    """Each row's sum and its `_Fault`, in arrays that broadcast to `[*states, A]`.

    A probe is a set of states. Its weight in each row must lie between 0 and the row's sum.
    """
    like = operator.function.program.arguments[-1]
    ones, numbers = jnp.ones(like.size, like.dtype), jnp.arange(like.size, dtype=jnp.uint32)
    distinct = linear_maps.find_distinct(operator.function.program)
    mass = operator(ones)[distinct]
    frozen, sums = lax.stop_gradient((operator, mass))
    slack = (2 * terms + 8) * roundoff(ones)

    def fixed(value: Array) -> Array:
        return frozen(value)[distinct]

    def states_of(n: Array) -> Array:
        if is_exact:
            return numbers == n
        # The first probe is a checkerboard, which parts the neighbours that interpolation mixes.
        is_black = sum(jnp.unravel_index(numbers, like.shape)) % 2 == 0
        return jnp.where(n == 0, is_black, _scatter(numbers, n) < jnp.array(_DENSITIES)[n - 1])

    def apply(faults: Array, n: Array) -> tuple[Array, None]:
        value = _AMPLITUDE * states_of(n).astype(like.dtype)
        # A linear function is its own derivative, and XLA then computes the two only once.
        weight, slope = (x / _AMPLITUDE for x in jax.jvp(fixed, (value,), (value,)))
        is_negative = (weight < -slack) | (weight - sums > slack)
        fault = jnp.where(abs(weight - slope) <= slack, is_negative, _Fault.NOT_LINEAR)
        return jnp.maximum(faults, fault.astype(faults.dtype)), None

    count = like.size if is_exact else 1 + len(_DENSITIES)
    is_linear = abs(jax.jvp(fixed, (ones,), (ones,))[1] - sums) <= slack
    faults = jnp.where(is_linear, _Fault.NONE, _Fault.NOT_LINEAR)
    faults = jnp.where(jnp.isfinite(sums), faults, _Fault.NOT_FINITE).astype(jnp.int8)
    return mass, lax.scan(apply, faults, jnp.arange(count, dtype=jnp.uint32))[0]


def _scatter(numbers: Array, seed: Array) -> Array:
    """A number from 0 to 1 for each of these, by Fibonacci hashing, twice over."""
    golden = jnp.uint32(2654435769)
    mixed = (numbers + seed * golden) * golden
    return ((mixed ^ (mixed >> 15)) * golden).astype(jnp.float32) / 2.0**32


def _check_faults(
    checks: Checks, given: Given, faults: Input, describe: Callable[..., str]
) -> None:
    """A row that is not used may have any weights. But NaN would spread through the transpose."""
    is_used = given.mask & (given.rewards != -np.inf) & ~given.terminal[:, None]

    def explain(s: int, a: int) -> str:
        where = describe(s, a)
        if faults[s, a] == _Fault.NOT_FINITE:
            return f"expect must be finite, even for an unavailable action, but is not at {where}"
        if faults[s, a] == _Fault.NOT_LINEAR:
            return f"{_NOT_LINEAR}. It is not linear at {where}"
        return (
            f"expect gives some next state a negative weight at {where}. Interpolation must be "
            "linear, and must not extrapolate"
        )

    checks.require((faults == _Fault.NONE) | (~is_used & (faults != _Fault.NOT_FINITE)), explain)
