"""The model of a gymnax environment. Gymnax itself is never imported."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.exploration.explore import Exploration, check_starts, explore
from jaxdp.builders.exploration.numbering import Packing
from jaxdp.builders.exploration.simulator import INDEX, trace_step
from jaxdp.core.checks import Input, check_count, is_traced
from jaxdp.unstable.draws import changes_with_draws, draws
from jaxdp.unstable.internals import eagerly
from jaxdp.unstable.tracing import trace

START_SAMPLES = 2**12
"""A random start is estimated from this many resets, which gives each chance to within 0.02."""


def explore_gymnax(
    env: Any,
    params: Any = None,
    *,
    samples: int | None = None,
    starts: tuple[Any, Input] | None = None,
    horizon: int | None = None,
    seed: int = 0,
    max_states: int | None = None,
    progress: bool = True,
) -> Exploration:
    """The model of a gymnax environment, as in `explore_gymnax(*gymnax.make("Catch-bsuite"))`.

    Only the parts of the state that rewards, ends or moves read are kept, and `index` ignores the
    others. If the step counter is kept, episodes end at `max_steps_in_episode`. Otherwise the model
    has no time limit, and `backward_induction` plans for one. The model's agent sees the state, and
    not only the observation.

    Args:
        env: an environment with discrete actions, and no wrapper.
        params: by default `env.default_params`.
        samples: estimate the model from so many PRNG keys. Without it a random step is refused.
        starts: a pair, as in `explore`. By default a random start is estimated from 4,096 resets.
        horizon: as in `explore`.
        seed: from which the keys of the samples and the resets are made.
        max_states: the search stops with an error once it has found more. By default it stops at
            64 MB of states, or as soon as they look continuous.
        progress: as in `explore`.
    """
    if not hasattr(type(env), "step_env"):
        cause = "is a wrapper, which step_env would skip; pass the environment inside it"
        if not hasattr(env, "step_env"):
            cause = "is no gymnax environment; pass what gymnax.make returns, as (env, params)"
        raise ValueError(f"env, a {type(env).__name__}, {cause}")
    params = env.default_params if params is None else params
    if is_traced(params):
        raise ValueError("params cannot be traced; explore once, and call rebuild(params)")
    if not hasattr(space := env.action_space(params), "n"):
        raise ValueError(
            f"the actions of {type(env).__name__} are continuous, a {type(space).__name__}, and an "
            "exact model needs finitely many. Choose some in a step function for explore"
        )
    num_actions = check_count("the number of actions", space.n)

    states, chances = check_starts(None, _reset(env, params, seed) if starts is None else starts)
    packing = Packing.of_stacked(states)
    step = functools.partial(_step, env, _action_type(env, params, packing.like))
    is_read = _find_read(step, params, packing)

    def step_read_parts(params: Any, state: Any, action: Array, event: Array) -> tuple[Any, ...]:
        """Leave the unread parts as they are, and end on time if the counter is kept."""
        # Without samples the step gets one fixed key, and the search checks that it has no effect.
        chance, after, reward, done = step(
            params, state, action, None if samples is None else event
        )
        if getattr(is_read, "time", False) is True:
            done = jnp.logical_or(done, after.time >= params.max_steps_in_episode)
        after = jax.tree.map(lambda keeps, new, old: new if keeps else old, is_read, after, state)
        return chance, after, reward, done

    def identify(state: Any) -> Any:
        return jax.tree.map(lambda x, keeps: x if keeps else None, state, is_read)

    found = explore(
        step_read_parts,
        params,
        starts=(states, chances),
        num_actions=num_actions,
        identify=identify,
        horizon=horizon,
        max_states=max_states,
        samples=samples,
        seed=seed,
        check_keys=samples is None,
        progress=progress,
    )
    if starts is None and len(chances) > 1:
        note = f"The chances of the starts are an estimate from {START_SAMPLES:,} resets."
        found = dataclasses.replace(found, notes=(*found.notes, note))
    return found


def _reset(env: Any, params: Any, seed: int) -> tuple[Any, Input]:
    """First states and their chances: one state, unless the start is random."""
    with eagerly():
        key = jax.random.key(check_count("seed", seed, 0))
        reset = trace(lambda key: env.reset_env(key, params)[1], key)
        is_random = draws(reset) and jax.jit(changes_with_draws)(reset, (key,))
        count = START_SAMPLES if is_random else 1
        states = jax.jit(lambda: jax.vmap(reset)(jax.random.split(key, count)))()
    return states, np.full(count, 1 / count)


def _action_type(env: Any, params: Any, state: Any) -> Any:
    """int32, unless float64 is on and the environment mixes actions with its default integers."""
    try:
        jax.eval_shape(lambda *args: env.step_env(jax.random.key(0), *args), state, INDEX, params)
    except TypeError:
        return int
    return np.int32


def _step(env: Any, action_type: Any, params: Any, state: Any, action: Array, key: Any) -> Any:
    """One step with no reset and no time limit. With no `key`, a fixed one is used."""
    key = jax.random.key(0) if key is None else key
    _, state, reward, done, _ = env.step_env(key, state, action.astype(action_type), params)
    return 1.0, state, jnp.asarray(reward, float), done


def _find_read(step: Callable[..., Any], params: Any, packing: Packing) -> Any:
    """A state with True for each array that a reward or an end may depend on, now or later."""
    functions = (lambda *args: step(*args[:3], None)), None, None
    traced = trace_step(functions, params, packing, (1, 1))[0].function
    first, count = len(jax.tree.leaves(params)), len(packing.shapes)
    dependence = traced.program.dependence(range(first, first + count))
    on_state, is_read = dependence[:, 1:-2], dependence[:, -2:].any(1)
    for _ in range(count):  # Whatever feeds a part that is read is itself read, a step later.
        is_read |= on_state[:, is_read].any(1)
    return packing.structure.unflatten(is_read.tolist())
