"""An audit of models that mix slowly, against policy iteration on SciPy's sparse LU.

`python -m tests.linear.slow_models 300` audits that many, and prints each fault.
"""

import collections
import sys
import warnings

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import jaxdp

SIZES = (100, 400, 1600, 4900)
"""Squares, and one or two for each linear solver. Models of one size share their programs."""
GAMMAS = (0.999, 0.99999, 1 - 1e-7, 1 - 1e-9, 1.0, None)
"""None stands for the average reward."""
ACTIONS, SUCCESSORS = 3, 4
AGREEMENT = 1e-5
"""The share of the largest answer by which LU may be off, if it is to count as having solved."""
MOST_IMPROVEMENTS = 300


def _ring(rng, s, size):
    return (s + rng.choice([1, 1, 1, 2] if rng.random() < 0.5 else [1], (size, ACTIONS, 4))) % size


def _line(rng, s, size):
    return np.clip(s + np.array([1, -1, 0, -rng.integers(2)]), 0, size - 1)


def _wear(rng, s, size):
    return np.minimum(s + np.array([0, 1, 2, 1]), size - 1) * (np.arange(ACTIONS) < 2)[:, None]


def _plane(rng, s, size):
    side = round(size**0.5)
    row, column = (
        np.clip(x + y, 0, side - 1) for x, y in zip(divmod(s, side), _MOVES, strict=True)
    )
    return row * side + column


def _clusters(rng, s, size):
    each = size // rng.choice([4, 10, 20])
    successors = s // each * each + rng.integers(each, size=(size, ACTIONS, SUCCESSORS))
    successors[..., 0] = s[..., 0] // each * each + (s[..., 0] + 1) % each
    successors[..., -1] = rng.integers(size, size=(size, ACTIONS))
    return successors


_MOVES = np.array([[1, -1, 0, 0], [0, 0, 1, -1]])
KINDS = {f.__name__[1:]: f for f in (_ring, _line, _wear, _plane, _clusters)}


def draw(seed, size, gamma):
    """A kind's name, and the arguments of `sparse_mdp`. At gamma 1, state 0 is the end."""
    rng, s = np.random.default_rng(seed), np.arange(size)[:, None, None]
    kind, shape = list(KINDS)[seed % len(KINDS)], (size, ACTIONS, SUCCESSORS)
    successors = np.broadcast_to(KINDS[kind](rng, s, size), shape)
    spread = rng.choice([0.02, 0.3])
    weights = np.broadcast_to(1 + spread * rng.uniform(-1, 1, shape[rng.integers(2) :]), shape)
    if kind == "clusters":
        weights = weights * [1, 1, 1, 10.0 ** rng.integers(-8, -2)]
    rewards = -rng.random(shape[:2]) - rng.choice([0, 1, 100]) * s[..., 0] / size
    terminal = (s.ravel() == 0) & (gamma == 1)
    return kind, (successors, weights / weights.sum(-1, keepdims=True), rewards, terminal)


def by_lu(successors, chances, rewards, terminal, gamma, policy):
    """The values or gains from this first policy, and their error. None if LU cannot tell them."""
    size, s = len(rewards), np.arange(len(rewards))
    factor = np.where(terminal, 0, 1 if gamma is None else gamma)[:, None]
    rewards = np.where(terminal[:, None], 0, rewards)

    def advantages(x):
        value = x if gamma is not None else np.append(0, x[1:])
        drift = (chances * (value[successors] - value[:, None, None])).sum(-1)
        lost = (1 - factor) * value[:, None] + (x[0] if gamma is None else 0)
        return rewards + factor * drift - lost

    for _ in range(MOST_IMPROVEMENTS):
        places = s.repeat(SUCCESSORS), successors[s, policy].ravel()
        moves = sparse.csc_array(((factor * chances[s, policy]).ravel(), places), (size, size))
        matrix = sparse.eye_array(size, format="csc") - moves
        if gamma is None:  # The gain takes the place of state 0's bias, which is fixed at 0.
            matrix = sparse.hstack([np.ones((size, 1)), matrix[:, 1:]], format="csc")
        try:
            factors = splu(matrix, "MMD_AT_PLUS_A")
        except RuntimeError:
            return None
        x = np.zeros(size)
        for _ in range(4):
            x = x + factors.solve(advantages(x)[s, policy])
        table = advantages(x)
        noise = 4 * (abs(table[s, policy]).max() + np.finfo(float).eps * abs(x).max())
        if not (better := table.max(1) > table[s, policy] + noise).any():
            answer = np.full(size, x[0]) if gamma is None else x
            error = 2 * noise * (1 if gamma is None else abs(factors.solve(np.ones(size))).max())
            return (answer, error) if error <= AGREEMENT * abs(answer).max() else None
        policy = np.where(better, table.argmax(1), policy)
    return None


def audit(seed, size, gamma):
    """The outcome in a word, and the details. Faults are in capitals."""
    kind, (*lists, terminal) = draw(seed, size, gamma)
    mdp = jaxdp.sparse_mdp(*lists, terminal=terminal)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxdp.ConvergenceWarning)
        solution = jaxdp.average_reward(mdp) if gamma is None else jaxdp.solve(mdp, gamma)
    details = (
        f"seed {seed}, {kind}, {size} states, gamma {gamma}: "
        f"{jaxdp.Status(int(solution.status)).name}, bound {solution.error_bound:.2g}, "
        f"{solution.iterations} iterations, {solution.sweeps} sweeps"
    )
    # LU goes on from the solver's policy, which spares it many that it could not evaluate.
    firsts = np.asarray(solution.policy), np.full(size, ACTIONS - 1)
    with np.errstate(all="ignore"):
        exact = next(filter(None, (by_lu(*lists, terminal, gamma, x) for x in firsts)), None)
    if exact is None:
        return "beyond LU" if solution.converged else "beyond both", details
    found = solution.gains if gamma is None else solution.value
    if not abs(found - exact[0]).max() <= solution.error_bound + exact[1]:
        return "WRONG", details
    return "agrees" if solution.converged else "UNCONVERGED", details


def main(count):
    jax.config.update("jax_enable_x64", True)
    outcomes = collections.Counter()
    for seed in range(count):
        rest = seed // len(KINDS)
        gamma, size = GAMMAS[rest % len(GAMMAS)], SIZES[rest // len(GAMMAS) % len(SIZES)]
        outcome, details = audit(seed, size, gamma)
        outcomes[outcome] += 1
        if outcome != "agrees":
            print(outcome, details, flush=True)
    print(dict(outcomes))
    return int(any(map(str.isupper, outcomes)))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
