"""The best policy within one budget (Altman, 1999).

Each policy is a point (cost, reward), and random policies fill the convex hull of those points. The
answer lies on the hull's upper edge, between a policy that is over the budget and one that is not.
The slope between two such policies is a price for the cost. Solving for `reward - price * cost`
finds the point that is farthest above their chord, which replaces one of them, until there is none.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import by_row, check_model, choices
from jaxdp.certificate import statewise
from jaxdp.core.checks import Input, as_array, check_shape, namespace
from jaxdp.core.control import repeat, select
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import norm, one_hot, peak, pick, roundoff
from jaxdp.core.solution import Status, unused
from jaxdp.fast.equation import FastBellman
from jaxdp.models import capabilities
from jaxdp.models.rewarded import rewarded
from jaxdp.solvers import dead_ends, harness, implicit
from jaxdp.solvers.arguments import check_start
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import Bounds, round_up
from jaxdp.textbook.chain import System
from jaxdp.textbook.loop import iterate
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum
from jaxdp.textbook.stop import Tolerance
from jaxdp.unstable.compiling import compiled

_TOTAL_ROUNDINGS = 64
"""Totals that are this many roundings apart are taken to be equal."""
_MOST_PRICES = 128
"""Each price about halves the stretch of the hull that is left, so the search ends long before."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstrainedSolution:
    """The answer of `solve_constrained`. If the budget cannot be met, the cheapest policy's.

    Attributes:
        policy: `[S, A]` probabilities.
        value: `[S]`, that policy's value. Only its mean over the start is optimal.
        cost: its expected discounted cost from the start.
        multiplier: what one more unit of budget would add to the value: 0 if the budget does not
            bind, and `inf` if it cannot be met.
        status: a `Status` code.
        converged: whether the status is `CONVERGED`.
        error_bound: at least the error of `value`, and the distance of its mean from the optimum.
        iterations: how many unconstrained problems were solved.
    """

    policy: Array
    value: Array
    cost: Array
    multiplier: Array
    status: Array
    converged: Array
    error_bound: Array
    iterations: Array


def solve_constrained(
    mdp: MDP, gamma: Input, costs: Input, budget: Input, *, start: Input = None
) -> ConstrainedSolution:
    """The policy that earns most from the start, with an expected discounted cost within a budget.

    The answer is exact, and in general random. If no policy is within the budget, the status is
    `INFEASIBLE`.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1).
        costs: `[S]` or `[S, A]`. Those of terminal states and unavailable actions are ignored.
        budget: the most that the expected discounted cost may be.
        start: a distribution `[S]` or one state; by default the model's.

    >>> lever = jaxdp.dense_mdp(np.ones((1, 2, 1)), [[0.0, 3.0]])
    >>> best = jaxdp.solve_constrained(lever, 0.5, costs=[[0.0, 1.0]], budget=0.5)
    >>> best.policy.tolist(), float(best.value[0]), float(best.multiplier)
    ([[0.75, 0.25]], 1.5, 3.0)
    """
    checks, shape = check_model(mdp), (mdp.num_states, mdp.num_actions)
    mdp.next_state_rule.require_mean("solve_constrained")
    discount = Discount.of(checks, gamma, mdp.dtype)
    checks.require(discount.complement > 0, lambda: "solve_constrained needs gamma below 1")
    costs = as_array("costs", costs, mdp.dtype)
    check_shape("costs", costs, {"[S]": shape[:1], "[S, A]": shape})
    terminal, available = choices(mdp)
    is_used = available.T & ~terminal[:, None]
    costs = namespace(costs, is_used).where(is_used, by_row(costs, shape), 0)
    checks.require(
        abs(costs) < np.inf,
        lambda s, a: f"costs must be finite, found {costs[s, a]} at state {s}, action {a}",
    )
    budget = checks.scalar("budget", budget, mdp.dtype, lambda b: b > -np.inf, "a number or inf")
    start = check_start(checks, start, mdp)
    mdp, is_doomed = capabilities.for_solvers(mdp), None
    if capabilities.has_dead_ends(mdp):
        mdp, is_doomed = dead_ends.avoid(mdp, discount.gamma)
        checks.require(
            ~is_doomed | (start == 0),
            lambda s: f"every policy is worth -inf: start has state {s}, which leads to a dead end",
        )
        costs = jnp.where(is_doomed[:, None], 0, costs)
    found = _solve(_Problem(mdp, discount, costs.T, budget, start, checks.valid))
    found = found if is_doomed is None else dead_ends.restore(found, is_doomed)
    return harness.report(found, takes_tol=False)


class _Point(NamedTuple):
    """A policy of actions, its visits to each state, and what those add up to."""

    policy: Array
    visits: Array
    totals: Array
    """`[2]`, the reward and the cost."""
    sizes: Array
    """The same, summed without their signs."""


class _Problem(NamedTuple):
    mdp: MDP
    discount: Discount
    costs: Array
    budget: Array
    start: Array
    valid: Array

    @property
    def tables(self) -> Array:
        """`[2, A, S]`, the rewards and the costs."""
        return jnp.stack([jnp.where(self.mdp.available, self.mdp.rewards, 0), self.costs])

    def weigh(self, weights: Array, active: Array) -> Bellman:
        """The equation whose rewards are this mix of the rewards and the costs."""
        terms = weights[:, None, None] * self.tables
        cancelled = abs(terms).sum(0) - abs(terms.sum(0))
        errors = abs(weights[0]) * self.mdp.reward_errors + 2 * roundoff(terms) * cancelled
        rewards = jnp.where(self.mdp.available, terms.sum(0), -jnp.inf)
        mdp = rewarded(self.mdp, rewards, errors, active)
        return FastBellman(mdp, self.discount, Maximum(), active)

    def solve(self, system: System, b: Array, active: Array, *, transpose: bool = False) -> Array:
        """A differentiable linear solve. No episode is longer than the discount's horizon."""
        steps = 1 / self.discount.complement
        return implicit.solve_linear(system, b, active, transpose=transpose, steps=steps)

    def locate(self, policy: Array, active: Array) -> _Point:
        """Where a policy lies in the plane of rewards and costs."""
        system = Bellman(self.mdp, self.discount, Maximum(), active).system(policy)
        visits = self.solve(system, self.start, active, transpose=True)
        visits -= lax.stop_gradient(jnp.minimum(visits, 0))
        terms = jax.vmap(pick, (0, None))(self.tables, policy) * visits[None]
        return _Point(policy, visits, terms.sum(1), abs(terms).sum(1))

    def affords(self, point: _Point) -> Array:
        """Whether a policy keeps the budget, up to rounding."""
        slack = _TOTAL_ROUNDINGS * roundoff(point.sizes) * point.sizes[1]
        return point.totals[1] <= self.budget + slack


class _Search(NamedTuple):
    """The state of the search."""

    cheap: _Point
    dear: _Point
    """The best policies so far within the budget and beyond it."""
    weights: Array
    value: Array
    policy: Array
    """The weights of reward and cost in the last problem that was solved, and its answer."""
    solves: Array
    goes_on: Array


def _price(cheap: Array, dear: Array) -> Array:
    """The slope of the chord between two policies' totals."""
    reward, cost = dear - cheap
    return jnp.where((cost > 0) & (reward > 0), reward / jnp.where(cost > 0, cost, 1), 0)


def _search(problem: _Problem, active: Array) -> _Search:
    """Solve one unconstrained problem after another, to find the two policies around the budget.

    Problem 0 ignores the cost, and ends the search if its answer is within the budget. Problem 1
    ignores the reward, and ends it if even the cheapest policy is over. Each later one prices the
    cost at the slope of the chord, until its answer no longer lies above that chord.
    """

    def advance(n: Array, old: _Search) -> _Search:
        price = jnp.where(n == 1, 1, _price(old.cheap.totals, old.dear.totals))
        weights = jnp.stack([(n != 1).astype(price.dtype), -price])
        bellman = problem.weigh(weights, old.goes_on)
        first = jnp.where(n < 2, bellman.greedy(bellman.q(None)), old.policy)
        run = iterate(PolicyIteration(), bellman, Iterate(old.value, first))
        policy = run.policy
        new = problem.locate(policy, old.goes_on)
        noise = _TOTAL_ROUNDINGS * roundoff(price) * (abs(weights) * new.sizes).sum()
        is_above = (n < 2) | ((weights * (new.totals - old.dear.totals)).sum() > noise)
        is_cheap = problem.affords(new)
        cheap = select((n < 2) | (is_above & is_cheap), new, old.cheap)
        dear = select((n == 0) | ((n > 1) & is_above & ~is_cheap), new, old.dear)
        goes_on = jnp.where(n < 2, is_cheap == (n == 1), is_above)
        found = _Search(cheap, dear, weights, run.value, policy, n + 1, goes_on)
        return select(old.goes_on, found, old)

    zero, pair = jnp.zeros_like(problem.start), jnp.zeros(2, problem.start.dtype)
    nowhere = _Point(zero.astype(jnp.int32), zero, pair, pair)
    first = _Search(nowhere, nowhere, pair, zero, nowhere.policy, jnp.int32(0), active)
    return repeat(lambda n, found: found.goes_on & (n < _MOST_PRICES), advance, first)


def _is_reached(visits: Array) -> Array:
    """Whether visits are enough to divide by. A quotient's derivative squares its divisor."""
    return visits > np.sqrt(jnp.finfo(visits.dtype).tiny)


def _mix(problem: _Problem, found: _Search, active: Array) -> tuple[Array, Array]:
    """The policy `[A, S]` that mixes the visits of the two to spend the budget, and the price."""
    # Each of the two is best at the final price only in the states that it reaches. A derivative
    # by a probability of 0 looks into the others too, so there they follow the last policy found.
    pair = [
        jnp.where(_is_reached(x.visits), x.policy, found.policy) for x in (found.cheap, found.dear)
    ]
    both = jax.vmap(problem.locate, (0, None))(jnp.stack(pair), active)
    low, high = both.totals[:, 1]
    binds = (found.solves > 2) & (high > low)
    share = (jnp.where(binds, problem.budget, low) - low) / jnp.where(binds, high - low, 1)
    share -= lax.stop_gradient(jnp.minimum(share, 0))
    visits = jnp.stack([1 - share, share])[:, None] * both.visits
    is_reached = _is_reached(visits.sum(0))
    chance = (visits[1] / jnp.where(is_reached, visits.sum(0), 1))[None]
    cheap, dear, last = (
        one_hot(x, problem.mdp.num_actions).astype(chance.dtype) for x in (*pair, found.policy)
    )
    policy = jnp.where(is_reached[None], cheap + chance * (dear - cheap), last)
    return policy, jnp.where(binds, _price(*both.totals), 0)


def _bound_errors(
    bellman: Bellman, value: Array, policy: Array, scale: Array
) -> tuple[Array, Array]:
    """`[S]`, how far a value is from its equation's answer, and whether that is near enough.

    Each state is judged at its own scale, or at `scale` if that is larger.
    """
    change = abs(bellman.best(bellman.advantages(value)))
    change += bellman.best(jnp.where(bellman.mdp.available, bellman.rounding(value), 0))
    bound = jnp.full_like(value, round_up(peak(change) / bellman.discount.complement))
    tolerance = Tolerance(None, Bounds.of(bellman).reward_size)
    errors = statewise.Errors(bound, bound, jnp.full_like(value, scale))
    errors, holds = statewise.tighten(bellman, value, policy, errors, tolerance)
    return errors.bound, holds


def _certify(
    problem: _Problem, found: _Search, policy: Array, values: Array, active: Array
) -> tuple[Array, Array]:
    """The status and the bound, given the policy's values `[2, S]` for the reward and the cost.

    Whatever the price, no policy within the budget earns more than `V(price) + price * budget`,
    where V is the best value of the reward less the priced cost. So a policy that earns that much
    and keeps the budget is optimal.
    """
    start, budget = problem.start, problem.budget
    price, sizes = -found.weights[1], jnp.maximum(found.cheap.sizes, found.dear.sizes)

    def check_policy_value(weights: Array, value: Array) -> tuple[Array, Array]:
        bellman = problem.weigh(weights, active)
        chain = dataclasses.replace(bellman, mdp=bellman.system(policy).chain)
        return _bound_errors(chain, value, jnp.zeros_like(found.policy), jnp.zeros_like(price))

    errors, are_near = jax.vmap(check_policy_value)(jnp.eye(2, dtype=start.dtype), values)
    # Rewards and priced costs may cancel to 0, so V is judged at the scale of its terms.
    priced, scale = problem.weigh(found.weights, active), (abs(found.weights) * sizes).sum()
    error, is_near = _bound_errors(priced, found.value, found.policy, scale)
    reward, cost, reward_error, cost_error, best, best_error = (
        (start * x).sum() for x in (*values, *errors, found.value, error)
    )
    worth = jnp.where(price > 0, price * budget, 0)
    gap, excess = abs(best + worth - reward), jnp.maximum(cost - budget, 0)
    may_lose, may_overspend = (
        Tolerance(None, norm(table)).allowed(size, norm(value))
        for table, size, value in zip(problem.tables, sizes, values, strict=True)
    )
    is_optimal = (gap <= may_lose + price * may_overspend) & (excess <= may_overspend)
    holds = are_near.all() & is_near & is_optimal
    summed = (start * (abs(found.value) + abs(values[0]))).sum() + abs(worth)
    bound = gap + best_error + reward_error + price * (excess + cost_error)
    bound += len(start) * roundoff(start) * summed

    was_cheapest = found.solves == 2  # Then `best` is minus the least cost.
    is_infeasible = was_cheapest & (-best - best_error > budget)
    status = jnp.where(holds & ~was_cheapest, Status.CONVERGED, Status.PRECISION_LIMIT)
    status = jnp.where(is_infeasible, Status.INFEASIBLE, status)
    bound = jnp.where(was_cheapest, jnp.inf, round_up(jnp.maximum(bound, peak(errors[0]))))
    return jnp.where(active, status, Status.INVALID_INPUT).astype(jnp.int32), bound


@compiled
def _solve(problem: _Problem) -> ConstrainedSolution:
    """The search finds two policies. What is computed from them has the optimum's derivative."""
    frozen, active = lax.stop_gradient(problem), problem.valid & problem.mdp.valid
    found = _search(frozen, active)
    policy, price = _mix(problem, found, active)
    system = Bellman(problem.mdp, problem.discount, Maximum(), active).system(policy)
    sides = (problem.tables * policy[None]).sum(1)
    values = jax.vmap(lambda side: problem.solve(system, side, active))(sides)
    values = jnp.where(problem.mdp.terminal[None], 0, values)
    status, bound = _certify(frozen, found, *lax.stop_gradient((policy, values)), active)
    price = jnp.where(status == Status.INFEASIBLE, jnp.inf, price)
    numbers: Any = policy.T, values[0], (problem.start * values[1]).sum(), price
    numbers = select(active, numbers, jax.tree.map(unused, numbers))
    bound = jnp.where(active, bound, jnp.inf)
    fields: Any = *numbers, status, status == Status.CONVERGED, bound, found.solves
    return ConstrainedSolution(*fields)
