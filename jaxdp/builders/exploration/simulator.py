"""A simulator that is given as JAX functions, as the search sees it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.exploration.growth import Parts, name_parts
from jaxdp.builders.exploration.numbering import Packing, describe_state
from jaxdp.builders.exploration.search import Expansion
from jaxdp.builders.function import precision_of
from jaxdp.builders.rows import Given
from jaxdp.builders.steps import (
    Functions,
    Names,
    as_given,
    check_given,
    check_results,
    trace_functions,
)
from jaxdp.core.checks import Checks, sum_tolerance
from jaxdp.core.pytrees import STATIC, model
from jaxdp.models.step import Results, Step
from jaxdp.unstable.draws import changes_with_draws
from jaxdp.unstable.tracing import Traced

INDEX = jax.ShapeDtypeStruct((), np.int32)
"""The type of actions and events, which is what simulators expect."""

_BLOCK_WORDS = 2**11, 2**15, 2**19
"""States are expanded in blocks whose successors take about this many words. Each size compiles
once, and is used when the waiting states would fill a quarter of it."""


@model
class PackedStep:
    """A step on states that are pytrees, with the means to pack those and their keys into words."""

    step: Step
    identify: Traced | None
    packing: Packing = dataclasses.field(metadata=STATIC)
    checks_draws: bool = dataclasses.field(metadata=STATIC)
    """Whether the step draws random numbers, which must be shown not to matter."""

    @property
    def key_packing(self) -> Packing:
        """The packing of what `identify` returns."""
        return self.packing if self.identify is None else Packing.of(self.identify.program.outputs)

    def words(self, state: Any, name: str) -> tuple[Array, Array, Array]:
        """One state's words, its key's words, and whether the key holds it exactly."""
        leaves = self.packing.leaves(state, name)
        words, is_exact = self.packing.pack(leaves)
        if self.identify is None:
            return words, words, is_exact.all()
        identity = self.identify(self.packing.unpack(words))
        key, is_key_exact = self.key_packing.pack(jax.tree.leaves(identity))
        is_read = self.identify.program.dependence(range(len(leaves))).any(1)
        return words, key, (is_exact | ~is_read).all() & is_key_exact.all()

    def is_random(self, params: Any, state: Any, action: Array, event: Array) -> Array:
        """Whether other random numbers would change one transition."""

        def outcome(returned: Any) -> Any:
            probability, next_state, reward, done = Results(*returned)
            words, _ = self.packing.pack(self.packing.leaves(next_state, "next_state"))
            can_happen, done = probability > 0, jnp.asarray(False if done is None else done, bool)
            words = jnp.where(can_happen & ~done, words, 0)
            reward = jnp.where(can_happen, reward, jnp.zeros_like(reward))
            return probability, words, reward, can_happen & done

        return changes_with_draws(self.step.function, (params, state, action, event), outcome)


def trace_step(
    functions: Functions, params: Any, packing: Packing, sizes: tuple[int, int]
) -> tuple[Step, Packing]:
    """Trace the functions. Widen the state's types if a successor needs that."""
    while True:
        traces = trace_functions(functions, params, packing.like, INDEX)
        results = traces[0].program.outputs
        check_results("step", results, {"probability": (), "next_state": None, "reward": ()})
        found = jax.eval_shape(functools.partial(packing.leaves, name="next_state"), results[1])
        with jax.numpy_dtype_promotion("standard"):
            dtypes = tuple(map(jnp.result_type, packing.dtypes, found))
        if dtypes == packing.dtypes:
            return Step(*traces, *sizes), packing
        packing = packing._replace(dtypes=dtypes)


@jax.jit
def pack_states(packed: PackedStep, states: Any) -> tuple[Array, Array, Array]:
    """`PackedStep.words` for stacked states."""
    return jax.vmap(functools.partial(packed.words, name="start"))(states)


@jax.jit
def _expand(packed: PackedStep, params: Any, block: Array, checks_draws: bool) -> Any:
    """The results and choices of a block of states, with flags for the transitions' faults."""

    def transition(*args: Any) -> Any:
        results = packed.step.result(params, *args)
        words, key, is_exact = packed.words(results.next_state, "next_state")
        done = jnp.bool_(False) if results.done is None else results.done
        is_random = jnp.bool_(False)
        if packed.checks_draws:
            is_random = lax.cond(checks_draws, packed.is_random, lambda *_: False, params, *args)
        results = results._replace(next_state=words, done=done)
        return results, None if packed.identify is None else key, is_exact, is_random

    return packed.step.table(params, packed.packing.unpack(block), transition)


class JaxSimulator:
    """Runs a `PackedStep` on blocks of states, and checks what it returns."""

    def __init__(self, packed: PackedStep, params: Any) -> None:
        self.packed, self.params = packed, params
        self.dtype = precision_of(packed.step, params)
        width = packed.step.num_actions * packed.step.num_events * packed.packing.width
        self.sizes = [words // width for words in _BLOCK_WORDS if words >= width] or [1]
        self.unchecked: list[np.ndarray] = []
        """Large blocks whose draws are still to be checked. That takes dozens of times as long as
        expanding them, which would be wasted on a search that proves too large."""

    def block_size(self, waiting: int) -> int:
        return max(size for size in self.sizes if size <= 4 * waiting or size == self.sizes[0])

    def _run(self, states: np.ndarray, checks_draws: bool) -> Any:
        size = min(size for size in self.sizes if size >= len(states))
        block = states.take(np.arange(size), 0, mode="clip")
        results = _expand(self.packed, self.params, block, checks_draws)
        return jax.tree.map(lambda x: np.asarray(x)[: len(states)], results)

    def terminal(self, states: np.ndarray) -> np.ndarray:
        if self.packed.step.terminal is None:
            return np.zeros(len(states), bool)
        size = self.block_size(len(states))
        blocks = np.split(states, range(size, len(states), size))
        return np.concatenate([self._run(block, False)[1].terminal for block in blocks])

    def expand(self, states: np.ndarray) -> Expansion:
        postpones = self.packed.checks_draws and len(states) > self.sizes[0]
        if postpones:
            self.unchecked.append(states.copy())
        return self._expand(states, checks_draws=not postpones)

    def finish_checks(self) -> None:
        while self.unchecked:
            self._expand(self.unchecked.pop(0), checks_draws=True)

    @np.errstate(invalid="ignore", over="ignore")  # Pairs that are not used may compute anything.
    def _expand(self, states: np.ndarray, checks_draws: bool) -> Expansion:
        (results, keys, is_exact, is_random), choices = self._run(states, checks_draws)

        def describe(state: int, action: int | None = None) -> str:
            row = "" if action is None else f", action {action}"
            return f"state {self.describe(states[state])}{row}"

        chances, rewards = (x.astype(self.dtype) for x in (results.probability, results.reward))
        terminal, mask = choices
        given = Given(chances, rewards, terminal, mask, results.next_state, results.done)
        # All rows are checked in the end, when the model is built. A block that looks wrong is
        # checked now, so that the message can name the state as the user knows it.
        if _looks_wrong(given):
            given = as_given(results, choices, self.dtype, pays_by_event=True)
            check_given(given._replace(next_states=None), Names(), describe, num_states=0)
            given = given._replace(mask=given.mask & ~(given.rewards == -np.inf).any(-1))
        expansion, require = Expansion(given, keys), Checks().require
        if not is_exact.all():
            is_fine = is_exact | ~expansion.possible | given.done
            require(is_fine, lambda s, a, _: f"next_state holds NaN at {describe(s, a)}")
        if is_random.any():
            is_fine = ~is_random.any(-1) | ~given.mask | given.terminal[:, None]
            require(is_fine, lambda s, a: describe_random(describe(s, a)))
        return expansion

    def describe(self, state: np.ndarray) -> str:
        return describe_state(self.packed.packing.unpack(state))

    def parts(self, keys: np.ndarray) -> Parts:
        identities = self.packed.key_packing.unpack(keys)
        # Where `identify` only blanks some fields of the state, the others keep their names.
        has_fields = dataclasses.is_dataclass(identities) or isinstance(identities, dict)
        is_state = has_fields and type(identities) is type(self.packed.packing.like)
        name = "state" if is_state or self.packed.identify is None else "identify(state)"
        return name_parts(name, identities)


def _looks_wrong(given: Given) -> bool:
    """A quick test that every faulty block fails, as do those with a reward of `-inf`."""
    chances, used = given.probabilities, given.mask & ~given.terminal[:, None]
    sums_to_one = abs(np.einsum("sae->sa", chances) - 1) <= sum_tolerance(chances.shape[-1])
    is_sound = (sums_to_one | ~used).all() and (chances >= 0).all() and given.mask.any(1).all()
    return not (is_sound and np.isfinite(given.rewards).all())


def describe_random(where: str) -> str:
    """The refusal of a step that draws its own random numbers."""
    return (
        f"step depends on random numbers at {where}, so one key would show only one of the "
        "outcomes. Pass samples=n to estimate the model from n keys. For an exact model, list each "
        "outcome as an event with its probability, and return the mean of a noisy reward"
    )
