"""The steps of an average-reward run: a first policy, policy iteration, and finer bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.average import bias, bounds
from jaxdp.average.equation import AverageBellman, faintly_discounted, replace_rewards, undiscounted
from jaxdp.average.evaluation import Value
from jaxdp.certificate.stall import NEGLIGIBLE
from jaxdp.certificate.statewise import gross_rewards
from jaxdp.core.control import select
from jaxdp.core.reductions import is_single, norm, one_hot, peak, peaks, pick, roundoff, top, total
from jaxdp.fast.adaptive import Adaptive
from jaxdp.fast.choice import sweeps_worth_a_solve
from jaxdp.fast.equation import finite_guess
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.bounds import round_up
from jaxdp.textbook.chain import follow
from jaxdp.textbook.loop import Run, Schedule, iterate
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Mean
from jaxdp.textbook.stop import ACCURACY, Tolerance
from jaxdp.unstable.compiling import compiled

MOST_CORRECTIONS = 32
"""The improvements allowed to a policy that is already nearly optimal. The bound holds anyway."""


class Task(NamedTuple):
    """A model whose best gains are wanted."""

    mdp: MDP
    tol: Array | None
    max_iterations: Array | None
    active: Array

    @property
    def reward_size(self) -> Array:
        """The largest |expected reward|."""
        least, most = self.mdp.reward_range()
        return peak(jnp.maximum(-least, most))

    def allowed(self, own: Array, gains: Array) -> Array:
        """`[S]`, the error that counts as converged where the mean of |reward| is `own`."""
        # Gains of exactly 0 can be proven only to within the rounding of a rounding.
        scale = jnp.maximum(norm(gains), roundoff(gains) * jnp.minimum(self.reward_size, 1))
        return Tolerance(self.tol, self.reward_size).allowed(own, scale)


class Found(NamedTuple):
    """A policy with its value. Its gains, and the best gains, are from `low` to `high`."""

    policy: Array
    value: Value
    low: Array
    high: Array
    bias_error: Array
    """About how far the bias may be off."""
    iterations: Array
    sweeps: Array
    is_cut: Array
    """Whether the limit on iterations ended the search."""
    holds: Array
    """Whether the interval is narrow enough."""

    @classmethod
    def unproven(cls, policy: Array, iterations: Array, sweeps: Array, like: Array) -> "Found":
        """A policy of which nothing is known yet."""
        zero, no = jnp.zeros_like(like), jnp.bool_(False)
        interval = zero - jnp.inf, zero + jnp.inf
        return cls(policy, Value(zero, zero, zero), *interval, zero[0], iterations, sweeps, no, no)

    @property
    def gains(self) -> Array:
        """`[S]`, within the interval even if the evaluation failed."""
        gains = self.value.gains
        gains = jnp.where(jnp.isfinite(gains), gains, (self.low + self.high) / 2)
        return jnp.fmin(jnp.fmax(gains, self.low), self.high)

    @property
    def errors(self) -> Array:
        """`[S]`, the most that each of the gains is off."""
        return round_up(jnp.maximum(self.high - self.gains, self.gains - self.low))

    def judge(self, task: Task, own: Array | None = None) -> "Found":
        """Fill in `holds`, given each state's mean of |reward| if that has been found.

        Until then float64 aims at the same small error in every state, however large its gain.
        """
        own = abs(self.gains) * is_single(self.low) if own is None else own
        # With no `tol`, what the policy loses counts as an error too.
        off = round_up(self.high - self.low) if task.tol is None else self.errors
        holds = (off <= task.allowed(own, self.gains)).all()
        if task.tol is None and isinstance(task.mdp.next_state_rule, Mean):
            # If the policy always pays 0 and nothing pays more, the only errors are those of fair
            # gambles. Each is a few roundings of its own stakes, which count towards the scale.
            paid = pick(task.mdp.rewards, self.policy)
            holds |= ((paid == 0) & (top(task.mdp.rewards) == 0) & (self.gains == 0)).all()
        return self._replace(holds=holds & (off < jnp.inf).all())

    @jax.jit
    def has_accurate_bias(self, task: Task) -> Array:
        """Whether the bias is good enough. A `tol` asks nothing of it."""
        depth, height = peaks(-self.value.bias, self.value.bias)
        rewards = peak(jnp.where(task.mdp.available, gross_rewards(task.mdp), 0))
        allowed = ACCURACY[depth.dtype.name] * jnp.maximum(depth + height, rewards)
        return (task.tol is not None) | ((self.bias_error <= allowed) & (allowed < jnp.inf))


def _iterations_left(task: Task, iterations: Array) -> Array | None:
    return None if task.max_iterations is None else task.max_iterations - iterations


@compiled
def first_policy(task: Task, init: Array | None, *, sweeps_first: bool) -> Found:
    """The best policy under a faint discount, which is nearly always the best without one.

    On the way to it lie policies with a set of states that takes 10^100 steps to leave. No float
    holds their bias, but a discount bounds their values.
    """
    mdp, zero = task.mdp, jnp.int32(0)
    bellman = faintly_discounted(mdp, task.active)
    value = jnp.zeros_like(mdp.start)
    init = None if init is None else finite_guess(init, mdp)
    policy, iterations, sweeps = bellman.greedy(bellman.q(init)), zero, zero
    if mdp.num_actions > 1:
        if sweeps_first:
            # The policy that is greedy for the rewards may trap a long chain at its worst end, from
            # which each improvement frees only a few states. Acting at random sets no such trap.
            at_random = mdp.available / total(mdp.available.astype(mdp.dtype))[None]
            value, sweeps = bellman.evaluate(at_random, value, 0.0)
            value = jnp.where(jnp.isfinite(value), value, 0)
            adaptive, limit = Adaptive(sweeps_worth_a_solve(mdp), sweeps), task.max_iterations
            run = iterate(
                adaptive, bellman, Iterate(value), limit=limit, schedule=Schedule(4, 4, 20)
            )
            policy, value = run.policy, run.value
            iterations, sweeps = run.iterations, sweeps + run.sweeps
        left = _iterations_left(task, iterations)
        run = iterate(PolicyIteration(), bellman, Iterate(value, policy), limit=left)
        policy = run.policy
        iterations, sweeps = iterations + run.iterations, sweeps + run.sweeps
    return Found.unproven(policy, iterations, sweeps, value)


def _improve(
    mdp: MDP, rewards: Array, found: Found, active: Array, limit: Array | int
) -> tuple[Run, Value, Array]:
    """Policy iteration from the policy found, with other rewards. Gives the next policy too."""
    equation = AverageBellman.of(replace_rewards(mdp, rewards), active)
    start = Iterate(jnp.stack(found.value), found.policy)
    run = iterate(PolicyIteration(), equation, start, limit=limit)
    return run, Value(*run.value), run.policy


def _only(policy: Array, table: Array) -> Array:
    """The table with `-inf`, which makes an action unavailable, off the policy."""
    return jnp.where(one_hot(policy, len(table)), table, -jnp.inf)


def _negated_rates(mdp: MDP, found: Found) -> Array:
    """`[A, S]`, at least minus the rate of each of the policy's pairs."""
    bellman, h = undiscounted(mdp, jnp.bool_(True)), found.value.bias
    return _only(found.policy, bellman.rounding(h) - bellman.advantages(h))


@compiled
def search(task: Task, found: Found) -> Found:
    """Improve the policy to the end. Then take the first of tied actions, and evaluate that."""
    mdp = task.mdp
    left = _iterations_left(task, found.iterations)
    equation = AverageBellman.of(mdp, task.active)
    limit = PolicyIteration().limit(equation) if left is None else left

    def one_pass(n: Array, carry: tuple[Found, Array]) -> tuple[Found, Array]:
        old, active = carry
        is_first = n == 0
        run, value, better = _improve(mdp, mdp.rewards, old, active, jnp.where(is_first, limit, 1))
        most = NEGLIGIBLE * task.allowed(jnp.zeros_like(value.gains), value.gains)
        tied = jnp.where(run.is_last, equation.first_tied(better, value, most), better)
        new = old._replace(
            policy=jnp.where(is_first, tied, old.policy),
            value=value,
            high=jnp.fmin(old.high, bounds.bound_all(mdp, bounds.rates(mdp, value.bias))),
            iterations=old.iterations + jnp.where(is_first, run.iterations, 0),
            sweeps=old.sweeps + run.sweeps,
            is_cut=jnp.where(is_first, ~run.is_last, old.is_cut),
        )
        return select(active, new, old), active & (new.is_cut | (tied != better).any())

    found, _ = lax.fori_loop(0, 2, one_pass, (found, task.active))
    chain = replace_rewards(mdp, _only(found.policy, mdp.rewards))
    low = -bounds.bound_all(chain, _negated_rates(mdp, found))
    return bound_bias(task, found._replace(low=jnp.full_like(found.low, low))).judge(task)


def _chain_of(task: Task, found: Found) -> MDP:
    return follow(undiscounted(task.mdp, task.active).linearise(found.value.bias).mdp, found.policy)


def bound_bias(task: Task, found: Found) -> Found:
    """Fill in `bias_error` with the worst case, which is nearly always small enough."""
    return found._replace(bias_error=bias.bound_error(_chain_of(task, found), found.value))


@compiled
def refine_bias(task: Task, found: Found) -> Found:
    """Correct the bias, and estimate its error more closely."""
    value, error, sweeps = bias.refine(_chain_of(task, found), found.value, task.active)
    return found._replace(value=value, bias_error=error, sweeps=found.sweeps + sweeps)


_SCALE, _UPPER, _EVALUATE, _RESCALE, _LOWER = range(5)


@compiled
def sharpen(task: Task, found: Found) -> Found:
    """A bound for each state, and one that does not grow with the bias.

    The rates would equal the gains if nothing were rounded. What is left of them are the rewards of
    another average-reward model, whose gains are the errors. Five passes share one compiled search:

    1. Find each state's scale: the largest mean of |reward| among the policies that tie.
    2. Solve the model of the errors, for an upper bound. That may show a better policy.
    3. If so, evaluate the new policy,
    4. and find the scale again.
    5. Solve the model of the errors for the policy alone, and negated, for a lower bound.
    """
    mdp = task.mdp
    equation = AverageBellman.of(mdp, task.active)

    def one_pass(n: Array, carry: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        old, own, has_changed = carry
        is_upper, is_lower, is_scale = n == _UPPER, n == _LOWER, (n == _SCALE) | (n == _RESCALE)
        rates = bounds.rates(mdp, old.value.bias)
        level = equation.level(old.policy, old.value.gains)
        ties = (level & (rates >= old.value.gains[None])) | one_hot(old.policy, mdp.num_actions)
        gains = jnp.where(is_upper, old.value.gains, -old.value.gains)
        rate = jnp.where(is_upper, rates, _negated_rates(mdp, old))
        left = bounds.add_up(rate - gains[None], jnp.zeros_like(rate))
        rewards = jnp.select(
            [is_scale, is_upper, is_lower],
            [jnp.where(ties, gross_rewards(mdp), -jnp.inf), jnp.where(level, left, -jnp.inf), left],
            _only(old.policy, mdp.rewards),
        )
        active = task.active & (has_changed | ((n != _EVALUATE) & (n != _RESCALE)))
        run, value, policy = _improve(mdp, rewards, old, active, MOST_CORRECTIONS)

        errors, is_bounding = replace_rewards(mdp, left), task.active & (is_upper | is_lower)
        rate = bounds.add_up(bounds.rates(errors, value.bias), gains[None])
        negligible = NEGLIGIBLE * task.allowed(jnp.zeros_like(gains), gains)
        rate = bounds.drop_passing(errors, rate, gains + negligible, is_bounding)
        bound = bounds.bound_each(errors, old.policy, gains, rate, is_bounding)
        # A policy whose lead is only the rounding of its own rewards is tied, and not better.
        is_better = is_upper & (value.gains > negligible + 4 * mdp.relative_error * own).any()
        new = old._replace(
            policy=jnp.where(is_better, policy, old.policy),
            value=select(active & (n == _EVALUATE), value, old.value),
            high=jnp.where(is_upper, jnp.fmin(old.high, bound), old.high),
            low=jnp.where(is_lower, jnp.fmax(-bound, -jnp.inf), old.low),
            sweeps=old.sweeps + run.sweeps,
        )
        own = jnp.where(active & is_scale, value.gains, own)
        return new, own, has_changed | (new.policy != old.policy).any()

    start = found, jnp.zeros_like(found.low), jnp.bool_(False)
    found, own, _ = lax.fori_loop(_SCALE, _LOWER + 1, one_pass, start)
    return bound_bias(task, found).judge(task, jnp.fmax(own, abs(found.gains)))
