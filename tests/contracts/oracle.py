"""What the contracts ask of a solution, state by state, and when a solver may give up.

`PRECISION_LIMIT`, or an infinite bound, is justified only if moving each reward by `ROUNDINGS`
roundings of the terms in its backup moves some state's answer by more than that state is allowed.
`MAX_ITERATIONS` is justified only for a sweeping solver within 5e-8 of gamma 1, on a model that
`is_slow`. `CANCELLING_CYCLE` is justified only if some policy has a closed class that pays rewards,
and whose gain is within `ROUNDINGS` roundings of 0.
"""

import decimal
import math
from fractions import Fraction
from functools import cached_property

import numpy as np

from jaxdp import Status
from tests import exact
from tests.exact import Row, q_value

ACCURACY = {"float64": Fraction(1, 10**6), "float32": Fraction(1, 10**3)}
ROUNDINGS = 128
"""A backup of three successors rounds 14 times, and a bound on the policy's loss takes 3 to 6."""
SLOW_STEPS = 10**4
"""A million sweeps shrink an error by e^100 if episodes are no longer than this."""
_DIGITS = decimal.Context(prec=60, Emin=-999)


def _to_60_digits(function, x):
    x = Fraction(x)
    return Fraction(function(_DIGITS.divide(x.numerator, x.denominator)))


def _softmax(q, temperature):
    top = max(q.values())
    gaps = {a: (x - top) / temperature for a, x in q.items()}
    return {a: _to_60_digits(_DIGITS.exp, gap) for a, gap in gaps.items() if gap > -140}


def _mixed(rows, weights, temperature=0):
    """The row of a random choice among actions, with its entropy bonus."""
    moves, reward, size, total = {}, 0, 0, sum(weights.values())
    for a, weight in weights.items():
        p = weight / total
        bonus = -temperature * _to_60_digits(_DIGITS.ln, p) if temperature else 0
        reward, size = reward + p * (rows[a].reward + bonus), size + p * (rows[a].size + bonus)
        for t, chance in rows[a].moves.items():
            moves[t] = moves.get(t, 0) + p * chance
    return Row(moves, reward, size)


def followed(lists, table, policy, temperature=0):
    """The chain of a policy, `[S]` or `[S, A]`. An unavailable action raises `KeyError`."""
    chain = []
    for rows, choice, is_terminal in zip(table, policy, lists.terminal, strict=True):
        if is_terminal or np.ndim(choice) == 0:
            chain.append(rows[0 if is_terminal else int(choice)])
        else:
            weights = {a: Fraction(float(p)) for a, p in enumerate(choice) if p}
            chain.append(_mixed(rows, weights, temperature))
    return chain


def _paying(table, reward):
    return [
        {a: row._replace(reward=reward(s, row)) for a, row in rows.items()}
        for s, rows in enumerate(table)
    ]


def _mean_size(row, value):
    return sum(p * abs(value[t]) for t, p in row.moves.items())


class Truth:
    """The exact answer to one call. Subclasses give `value`, `scale`, `noise` and `earned`."""

    has_end, is_unbounded, may_cancel, is_slow = True, False, False, False
    field, final_size = "value", 0

    def __init__(self, lists, gamma, temperature=0):
        self.lists, self.table = lists, exact.rows_of(lists)
        self.gamma, self.temperature = Fraction(gamma), Fraction(float(temperature))
        self.dtype = lists.probabilities.dtype
        self.rounding = ROUNDINGS * Fraction(float(np.finfo(self.dtype).eps)) / 2

    @cached_property
    def allowed(self):
        """Contract 2's error for each state."""
        rewards = [abs(row.reward) for rows in self.table for row in rows.values()]
        reward = max(*rewards, self.final_size) + self.temperature * Fraction(math.log(3))
        unit = min(1, reward, max((abs(v) for v in self.value if abs(v) < math.inf), default=0))
        return [ACCURACY[self.dtype.name] * max(scale, unit) for scale in self.scale]

    def earned(self, policy):
        chain = followed(self.lists, self.table, policy, self.temperature)
        return exact.chain_value(chain, self.gamma)


class Optimal(Truth):
    """The discounted or the total reward, of the best policy or of a given one."""

    def __init__(self, lists, gamma, policy=None):
        super().__init__(lists, gamma)
        if self.gamma == 1:
            # A gamble that is fair to within the rounding of its given numbers counts as 0.
            unit = 2 * self.rounding / ROUNDINGS
            self.table = _paying(
                self.table, lambda _, r: r.reward * (abs(r.reward) > unit * r.size)
            )
        if policy is not None:
            self.table = [{0: row} for row in followed(lists, self.table, policy)]
            self.earned = lambda _: self.value
        answer = exact.optimum(self.table, self.gamma)
        self.value, self.is_unbounded = answer.value, answer.unbounded
        self.has_end = answer.has_end
        if policy is not None and not answer.has_end:  # The model may have one all the same.
            self.has_end = None

    @cached_property
    def _finite(self):
        """The table without infinite states and the ways to them, and its values."""
        lost = {s for s, v in enumerate(self.value) if not math.isfinite(v)}
        table = [
            {a: row for a, row in rows.items() if s not in lost and not lost & row.moves.keys()}
            or {0: Row({}, Fraction(0))}
            for s, rows in enumerate(self.table)
        ]
        return table, [0 if s in lost else v for s, v in enumerate(self.value)]

    def _most(self, reward):
        """The largest sum of `reward(state, row)` that an optimal policy collects."""
        table, value = self._finite
        slack = 2 * exact.resolution(value)
        best = [
            {a: row for a, row in rows.items() if q_value(row, value, self.gamma) >= v - slack}
            or rows
            for rows, v in zip(table, value, strict=True)
        ]
        best = _paying(best, reward)
        if self.gamma < 1 or len(best) > exact.LARGEST_EXACT:
            return exact.optimum(best, self.gamma).value
        sums = [exact.chain_value(chain, 1) for chain in exact.chains(best)]
        return [max(filter(math.isfinite, x), default=math.inf) for x in zip(*sums, strict=True)]

    @cached_property
    def scale(self):
        return self._most(lambda _, row: row.size)

    @cached_property
    def noise(self):
        """How far V* falls or rises if every backup errs by `rounding` of its terms."""
        table, value = self._finite

        def error(s, row):
            return self.rounding * (row.size + abs(value[s]) + _mean_size(row, value))

        def raised(s, row):  # At gamma 1 a free cycle is known from the graph, without rounding.
            return row.reward + (error(s, row) if row.size or self.gamma < 1 else 0)

        higher = exact.optimum(_paying(table, raised), self.gamma).value
        falls = self._most(error)
        return [max(fall, high - v) for fall, high, v in zip(falls, higher, value, strict=True)]

    @cached_property
    def may_cancel(self):
        if self.gamma < 1 or len(self.table) > exact.LARGEST_EXACT:
            return False
        for chain in exact.chains(self.table):
            for shares in exact.closed_classes(chain):
                gain = sum(p * chain[s].reward for s, p in shares.items())
                size = sum(p * chain[s].size for s, p in shares.items())
                if size and abs(gain) <= self.rounding * size:
                    return True
        return False

    @cached_property
    def is_slow(self):
        """Whether some policy's episodes are long, or a cycle must be repeated often to matter."""
        if 1 - self.gamma > 5e-8 or len(self.table) > exact.LARGEST_EXACT:
            return False
        table, value = self._finite
        largest = max(*map(abs, value), *(row.size for rows in table for row in rows.values()))
        for chain in exact.chains(table):
            closed = set()
            for shares in exact.closed_classes(chain):
                closed |= shares.keys()
                gain = sum(p * chain[s].reward for s, p in shares.items())
                if self.gamma < 1 or 0 < abs(gain) * SLOW_STEPS < largest:
                    return True
            steps = [row._replace(reward=int(s not in closed)) for s, row in enumerate(chain)]
            if max(exact.chain_value(steps, self.gamma)) > SLOW_STEPS:
                return True
        return False


class Soft(Truth):
    """The entropy-regularised optimum, by Newton's method to 30 decimal places."""

    def __init__(self, lists, gamma, temperature):
        super().__init__(lists, gamma, temperature)
        value, moved = exact.optimum(self.table, self.gamma).value, 1
        while moved > 1e-30:
            chain = [_soft_row(rows, value, self.gamma, self.temperature) for rows in self.table]
            new = [_to_60_digits(_DIGITS.plus, v) for v in exact.chain_value(chain, self.gamma)]
            value, moved = new, max(abs(x - y) for x, y in zip(new, value, strict=True))
        self.value = value
        self.scale = exact.chain_value([r._replace(reward=r.size) for r in chain], self.gamma)
        errors = [
            row._replace(reward=row.size + abs(v) + _mean_size(row, value) + self.temperature)
            for row, v in zip(chain, value, strict=True)
        ]
        self.noise = [self.rounding * x for x in exact.chain_value(errors, self.gamma)]
        self.is_slow = 1 - self.gamma <= 5e-8


def _soft_row(rows, value, gamma, temperature):
    q = {a: q_value(row, value, gamma) for a, row in rows.items()}
    return _mixed(rows, _softmax(q, temperature), temperature)


class Finite(Truth):
    """A finite horizon. Its states are the entries of `value[horizon + 1, S]`."""

    def __init__(self, lists, gamma, horizon, final_value, temperature=0):
        super().__init__(lists, gamma, temperature)
        self.final = [Fraction(float(v)) for v in np.where(lists.terminal, 0, final_value)]
        self.final_size = max(map(abs, self.final))
        value, scale, noise = self.final, [*map(abs, self.final)], [0] * len(self.final)
        self.value, self.scale, self.noise = value, scale, noise
        for _ in range(horizon):
            states = [self._backup(rows, value, scale, noise) for rows in self.table]
            value, scale, noise = map(list, zip(*states, strict=True))
            self.value, self.scale = value + self.value, scale + self.scale
            self.noise = noise + self.noise

    def _backup(self, rows, value, scale, noise):
        gamma = self.gamma
        choices = list(rows.values())
        if self.temperature:
            choices = [_soft_row(rows, value, gamma, self.temperature)]
        q = [q_value(row, value, gamma) for row in choices]
        sizes = [row.size + gamma * _mean_size(row, scale) for row in choices]
        errors = [
            self.rounding * (row.size + _mean_size(row, value) + self.temperature)
            + gamma * _mean_size(row, noise)
            for row in choices
        ]
        best = max(q)
        own = max(size for x, size in zip(q, sizes, strict=True) if x == best)
        return best, own, max(x + error - best for x, error in zip(q, errors, strict=True))

    def earned(self, policy):
        later = values = self.final
        for decision in policy[::-1]:
            chain = followed(self.lists, self.table, decision, self.temperature)
            later = [q_value(row, later, self.gamma) for row in chain]
            values = later + values
        return values


class Average(Truth):
    """The best reward per step from each state of a model that never ends."""

    field = "gains"

    def __init__(self, lists):
        super().__init__(lists, 1)
        chains = list(exact.chains(self.table))
        gains = [exact.chain_gains(chain) for chain in chains]
        sizes = [exact.chain_gains([r._replace(reward=r.size) for r in chain]) for chain in chains]
        self.value = [max(column) for column in zip(*gains, strict=True)]
        self.scale = [
            max(
                size[s]
                for gain, size in zip(gains, sizes, strict=True)
                if gain[s] + self.rounding * size[s] >= best
            )
            for s, best in enumerate(self.value)
        ]

    @cached_property
    def noise(self):
        """A backup adds up rewards and biases. The bias is the limit of `V - g / (1 - gamma)`."""
        rate = Fraction(1, 2**200)
        value = exact.optimum(self.table, 1 - rate).value
        terms = [
            abs(v - gain / rate) + max(row.size for row in rows.values())
            for v, gain, rows in zip(value, self.value, self.table, strict=True)
        ]
        ahead = exact.reach([{t for r in rows.values() for t in r.moves} for rows in self.table])
        return [self.rounding * max(terms[t] for t in states) for states in ahead]

    def earned(self, policy):
        return exact.chain_gains(followed(self.lists, self.table, policy))


def _beyond(errors, limits):
    """The first state whose error is above its limit, in words."""
    for s, (error, limit) in enumerate(zip(errors, limits, strict=True)):
        if not error <= limit + Fraction(1, 10**28):  # The inexact oracles go no further.
            return f"state {s} is off by {float(error):.3g}, above {float(limit):.3g}"
    return None


def faults(truth, solution, tol=None, *, is_sweeping=False, is_limited=False):
    """`{kind: details}` for each way in which a solution breaks the contracts."""
    status, bound = Status(int(solution.status)), float(solution.error_bound)
    if bool(solution.converged) != (status == Status.CONVERGED):
        return {"wrong status": f"converged disagrees with {status.name}"}
    if status == Status.INVALID_INPUT or truth.has_end is False:
        is_right = status == Status.INVALID_INPUT and not truth.has_end
        return {} if is_right else {"wrong status": f"{status.name}, has_end={truth.has_end}"}
    if status == Status.CANCELLING_CYCLE and truth.may_cancel:
        return {} if bound == math.inf else {"false bound": "finite on a cancelling cycle"}

    computed = np.ravel(getattr(solution, truth.field))
    errors = [exact.distance([x], [v]) for x, v in zip(computed, truth.value, strict=True)]
    limits = truth.allowed if tol is None else [Fraction(float(tol))] * len(errors)
    found = {}
    if bound != math.inf:
        found["false bound"] = _beyond(errors, [bound] * len(errors))

    if status == Status.CONVERGED:
        found["false convergence: value"] = _beyond(errors, limits)
        if truth.is_unbounded or not bound <= (np.finfo(float).max if tol is None else tol):
            found["false convergence: bound"] = f"{bound}, unbounded={truth.is_unbounded}"
        try:
            earned = truth.earned(solution.policy)
        except KeyError as action:
            return {"false convergence: policy": f"action {action} is unavailable"}
        losses = [0 if v == -math.inf else v - x for v, x in zip(truth.value, earned, strict=True)]
        most = limits if tol is None else [6 * limit for limit in limits]
        found["false convergence: policy"] = _beyond(losses, most)
    elif status == Status.UNBOUNDED:
        infinite = [x == math.inf for x in computed], [v == math.inf for v in truth.value]
        if not truth.is_unbounded or bound != math.inf or infinite[0] != infinite[1]:
            is_excused = truth.is_unbounded and truth.may_cancel
            found["wrong unbounded states"] = not is_excused and f"{infinite[0]}, not {infinite[1]}"
        elif not (truth.may_cancel or _beyond(truth.noise, limits) or is_limited):
            is_excused = is_sweeping and truth.is_slow
            found["wrong value beside unbounded"] = not is_excused and _beyond(errors, limits)
    else:
        is_justified = False
        if status == Status.MAX_ITERATIONS:
            is_justified = is_limited or (is_sweeping and truth.is_slow)
        if status == Status.PRECISION_LIMIT:
            is_justified = truth.may_cancel or _beyond(truth.noise, limits)
        if not is_justified:
            state = _beyond(errors, limits) or "the value is right"
            found[f"needless {status.name}"] = f"bound {bound:.3g}, {state}"
    return {kind: details for kind, details in found.items() if details}
