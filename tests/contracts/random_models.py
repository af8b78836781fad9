"""Hypothesis strategies for awkward small models.

`python -m tests.contracts.random_models 20000` audits that many, and prints what it found.
"""

import collections
import statistics
import sys
from fractions import Fraction

import hypothesis
import jax
import numpy as np
from hypothesis import strategies as st

from jaxdp import Status
from tests import exact
from tests.contracts.harness import END, SOLVERS, A, K, S, audit, run, small

GAMMAS = [0.0, 0.3, 0.5, 0.9, 0.99, 0.999, 0.9999, 1 - 1e-9, 1.0, 1.0, 1.0, 1.0]
PALETTES = [
    [0, 0, 1],
    [0, 0, -1],
    [-1],
    [-2, -1, 0, 0, 1],
    [-3, -1, -1, 0.1],
    [0, 1e-9, -3e-9],
    [1e6, -3e6, -1, 0],
    [1, 0.7, -1e9],
    [-1e-6, -1, -1e3, 0],
]


@st.composite
def models(draw, dtype):
    """Lists and a gamma: masks, terminals, `done`, ties, free cycles, rare moves, mixed scales."""
    size = draw(st.integers(1, S))
    reward = st.sampled_from(draw(st.sampled_from(PALETTES)))
    if draw(st.integers(0, 3)) == 0:
        reward = st.integers(-3000, 1000).map(lambda n: n / 1000)
    successor = st.sampled_from([*range(size), *[END] * draw(st.integers(0, 1))])
    weights = st.dictionaries(
        successor, st.sampled_from([1, 1, 2, 3, 7, 1e-3]), min_size=1, max_size=K
    )
    moves = weights.map(lambda w: {to: x / sum(w.values()) for to, x in w.items()})
    actions = st.lists(st.tuples(reward, moves), min_size=1, max_size=A)
    states = [[] if draw(st.integers(0, 5)) == 5 else draw(actions) for _ in range(size)]
    return small(*states, dtype=dtype), draw(st.sampled_from(GAMMAS))


def for_models(dtype, count, check):
    """Call `check(lists, gamma)` on the same `count` models every time."""
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(0)(settings(hypothesis.given(models(dtype))(lambda case: check(*case))))()


def main(count):
    jax.config.update("jax_enable_x64", True)
    for dtype in (np.float64, np.float32):
        statuses, ratios, violations = collections.Counter(), [], []

        def check(
            lists, gamma, dtype=dtype, statuses=statuses, ratios=ratios, violations=violations
        ):
            answer = exact.optimum(exact.rows_of(lists), Fraction(float(dtype(gamma))))
            for name in SOLVERS:
                solution = run(name, lists, gamma)
                statuses[name, Status(int(solution.status)).name] += 1
                try:
                    if error := audit(lists, gamma, solution, answer):
                        ratios.append(float(solution.error_bound) / float(error))
                except AssertionError:
                    violations.append((name, gamma, lists))

        for_models(dtype, count // 2, check)
        print(
            f"{dtype.__name__}: {statuses.total() // len(SOLVERS)} models, "
            f"{len(violations)} violations"
        )
        print(f"  median bound / error: {statistics.median(ratios):.3g}")
        for name in SOLVERS:
            print(
                f"  {name}:",
                {status: n for (solver, status), n in statuses.items() if solver == name},
            )
        for violation in violations[:3]:
            print(violation)


if __name__ == "__main__":
    main(int(sys.argv[1]))
