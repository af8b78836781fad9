"""Finding out whether a traced function's results depend on the random numbers that it draws.

Many simulators draw numbers that they then ignore, such as the next episode's start, so it is not
enough to see a draw in the program. Instead the program is run many times, with other numbers in
place of those that it draws. Every replacement is a number that the draw could really have given,
so a function whose results change is certainly random.

In the first trials each draw is, at random, as low as it can be, as high as it can be, or left to
chance. The later trials are turns, in which each discrete draw goes through its options in order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.unstable import jaxprs
from jaxdp.unstable.tracing import Traced

TRIALS = 32
"""A draw is at each of its ends in a third of these, so even the rarest side of a threshold is
missed with a chance of only (2/3)^32, which is two in a million."""
MOST_TURNS = 2**12
"""A draw with more options than this is tried with only so many of them."""


def is_key(x: Any) -> bool:
    """Whether this is an array of typed PRNG keys."""
    return jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def draws(traced: Traced) -> bool:
    """Whether any result of a function is computed with the help of `jax.random`."""
    return any(map(_is_random, jaxprs.prune(traced.program.jaxpr).eqns))


def draws_without_last_argument(traced: Traced) -> bool:
    """Whether a function draws from a key that does not come from its last argument."""

    def find(jaxpr: Any, marks: Sequence[bool]) -> list[bool]:
        def apply(equation: Any, marks: list[bool]) -> list[bool]:
            if (body := jaxprs.called(equation)) is not None:
                return find(body, marks)
            if not any(marks):
                found.extend(filter(_makes_numbers, jaxprs.within(equation)))
            return [any(marks)] * len(equation.outvars)

        return jaxprs.evaluate(jaxpr, marks, apply, constant=lambda _: False)

    found: list[Any] = []
    jaxpr = jaxprs.prune(traced.program.jaxpr)
    find(jaxpr, [False] * (len(jaxpr.invars) - 1) + [True])
    return bool(found)


def _makes_numbers(equation: Any) -> bool:
    """Whether this turns a key into random numbers, and not into other keys or into its data."""
    name = equation.primitive.name
    makes_keys = any(is_key(x.aval) for x in equation.outvars)
    return name.startswith("random_") and name != "random_unwrap" and not makes_keys


def changes_with_draws(
    traced: Traced, args: Any, summarise: Callable[[Any], Any] = lambda results: results
) -> Array:
    """Whether other random numbers change `summarise(traced(*args))`, a pytree of arrays."""
    jaxpr = jaxprs.prune(traced.program.jaxpr)
    inputs = lax.stop_gradient([*traced.captured, *jax.tree.leaves(args)])

    def run(number: Array) -> tuple[list[Array], Array]:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            results, turns = _Trial(number, number - TRIALS).run(jaxpr, inputs)
        results = jax.tree.unflatten(jax.tree.structure(traced.program.outputs), results)
        return jax.tree.leaves(summarise(results)), turns

    def try_next(carry: Any) -> Any:
        # Each trial is compared with the one before it, and not with the plain function, which XLA
        # may compile to round differently.
        number, before, turns, changed = carry
        now, needed = run(number)
        differs = jnp.stack([jnp.any(x != y) for x, y in zip(before, now, strict=True)]).any()
        return number + 1, now, jnp.maximum(turns, needed), changed | (differs & (number > 0))

    zero = np.int32(0)
    nothing = [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(run, zero)[0]]
    first: Any = zero, nothing, zero, np.False_
    return lax.while_loop(lambda carry: carry[0] < TRIALS + carry[2], try_next, first)[3]


def _is_random(equation: Any) -> bool:
    names = (x.primitive.name for x in jaxprs.within(equation))
    return any(name.startswith(("random_", "threefry")) for name in names)


def _ends_a_choice(equation: Any) -> bool:
    """Whether this is where `jax.random.choice` looks a draw up in its cumulative probabilities."""
    if equation.params.get("name") != "searchsorted" or equation.source_info.traceback is None:
        return False
    frames = equation.source_info.traceback.frames
    return any(x.function_name == "choice" and x.file_name == _CHOICE_FILE for x in frames)


_CHOICE_FILE = jax.random.choice.__code__.co_filename


class _Trial:
    """Runs a jaxpr with other random numbers. `turn` is negative in the first trials."""

    def __init__(self, number: Array, turn: Array | int) -> None:
        self.number, self.turn = number, turn
        self.turns: Any = np.int32(0)

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> tuple[list[Any], Array]:
        """The outputs, and how many turns its draws need to go through all their options."""
        inner = _Trial(self.number, self.turn)
        return jaxprs.evaluate(jaxpr, inputs, inner._apply), inner.turns

    def _need(self, turns: Any) -> None:
        most = jnp.minimum(jnp.max(turns, initial=0), MOST_TURNS)
        self.turns = jnp.maximum(self.turns, most.astype(np.int32))

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if _ends_a_choice(equation):
            return [self._choice(inputs[0], *jaxprs.bind(equation, inputs))]
        if not _is_random(equation):
            return jaxprs.bind(equation, inputs)
        if name in ("cond", "scan", "while"):
            outputs, turns = getattr(self, f"_{name}")(equation, inputs)
            self._need(turns)
            return outputs
        is_integer = equation.params.get("name") == "_randint"
        if not is_integer and (body := jaxprs.called(equation)) is not None:
            return jaxprs.evaluate(body, inputs, self._apply)
        if not is_integer and not name.startswith("random_"):
            raise ValueError(
                f"step draws random numbers inside `{name}`, where it cannot be checked whether "
                "they matter. Draw them outside it, or pass check_keys=False if you know that they "
                "do not"
            )
        inputs = [self._other_keys(x) if is_key(x) else x for x in inputs]
        outputs = jaxprs.bind(equation, inputs)
        if is_integer:
            return [self._integers(*inputs, *outputs)]
        if name == "random_poisson":  # Older versions of JAX draw this in a loop over bits.
            return [self._counts(*inputs, *outputs)]
        return [self._bits(*outputs)] if name == "random_bits" else outputs

    def _other_keys(self, keys: Array) -> Array:
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), self.number)
        return folded.reshape(keys.shape)

    def _bits(self, bits: Array) -> Array:
        """Random bits, from which all other draws are made."""
        lowest, highest = np.zeros((), bits.dtype), np.array(np.iinfo(bits.dtype).max, bits.dtype)
        # In its turns one entry is the highest and then the lowest, with all others at the opposite
        # end. Each item of a shuffle or a categorical draw so gets to be the first and the last.
        self._need(min(2 * bits.size, MOST_TURNS))
        is_chosen = jnp.arange(bits.size).reshape(bits.shape) == self.turn // 2
        in_turn = jnp.where(is_chosen == (self.turn % 2 == 0), highest, lowest)
        return jnp.where(self.turn < 0, _at_either_end(bits, bits, lowest, highest), in_turn)

    def _integers(self, keys: Array, minval: Array, maxval: Array, drawn: Array) -> Array:
        """`randint` takes a remainder, so its lowest and highest bits are not its ends."""
        limits = np.iinfo(drawn.dtype)
        bounds = jnp.asarray(minval), jnp.where(maxval > minval, maxval - 1, minval)
        lowest, highest = (_clip(x, limits).astype(drawn.dtype) for x in bounds)
        width = jnp.minimum(highest.astype(float) - lowest.astype(float), MOST_TURNS).astype(int)
        self._need(width + 1)
        in_turn = lowest + jnp.clip(self.turn, 0, width).astype(drawn.dtype)
        side = jax.random.bits(jax.random.fold_in(keys.ravel()[0], 0), drawn.shape)
        return jnp.where(self.turn < 0, _at_either_end(side, drawn, lowest, highest), in_turn)

    def _counts(self, keys: Array, mean: Array, drawn: Array) -> Array:
        """A Poisson draw has no highest value, so six standard deviations stand in for it."""
        highest = jnp.ceil(mean + 6 * jnp.sqrt(mean)).astype(drawn.dtype)
        return self._integers(keys, jnp.zeros_like(highest), highest + 1, drawn)

    def _choice(self, cumulative: Array, drawn: Array) -> Array:
        """The index of a weighted choice. An item with no weight does not get its turn."""
        weights = jnp.diff(cumulative, prepend=0)
        self._need(weights.shape[-1])
        index = jnp.clip(self.turn, 0, weights.shape[-1] - 1)
        is_possible = (self.turn >= 0) & (weights[..., index] > 0)
        return jnp.where(is_possible, index.astype(drawn.dtype), drawn)

    def _cond(self, equation: Any, inputs: list[Any]) -> Any:
        branches = [lambda *args, x=x: self.run(x, args) for x in equation.params["branches"]]
        return lax.switch(inputs[0], branches, *inputs[1:])

    def _scan(self, equation: Any, inputs: list[Any]) -> Any:
        params, (first, count) = equation.params, jaxprs.scan_sizes(equation)

        def body(carry: list[Any], sliced: list[Any]) -> Any:
            outputs, turns = self.run(params["jaxpr"], [*inputs[:first], *carry, *sliced])
            return outputs[:count], (outputs[count:], turns)

        carry, sliced = inputs[first : first + count], inputs[first + count :]
        carry, (stacked, turns) = lax.scan(body, carry, sliced, params["length"], params["reverse"])
        return [*carry, *stacked], turns

    def _while(self, equation: Any, inputs: list[Any]) -> Any:
        # There are no turns here, as a loop that draws until it succeeds might then never end.
        params, trial = equation.params, _Trial(self.number, -1)
        first = params["cond_nconsts"]
        last = first + params["body_nconsts"]
        outputs = lax.while_loop(
            lambda carry: trial.run(params["cond_jaxpr"], [*inputs[:first], *carry])[0][0],
            lambda carry: trial.run(params["body_jaxpr"], [*inputs[first:last], *carry])[0],
            inputs[last:],
        )
        return outputs, 0


def _at_either_end(side: Array, drawn: Array, lowest: Any, highest: Any) -> Array:
    """One of the three, chosen evenly by the random bits `side`."""
    return jnp.where(side % 3 == 0, lowest, jnp.where(side % 3 == 1, highest, drawn))


def _clip(x: Array, limits: np.iinfo) -> Array:
    """Integers, brought within the limits of another integer type."""
    own = np.iinfo(x.dtype)
    least, most = max(own.min, limits.min), min(own.max, limits.max)
    return jnp.clip(x, np.array(least, x.dtype), np.array(most, x.dtype))
