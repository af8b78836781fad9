"""Each condition of the stall test, on readings that meet it alone and on ones that just miss."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.certificate.stall import Progress
from jaxdp.textbook.bounds import Estimate, Ranges
from jaxdp.textbook.stop import Reading, Tolerance

UNIT = 2.0**-53
HORIZON = 100


def met(*, change, scale=1.0, smallest=1.0, relative=None, idle=0, tol=1e-30, horizon=HORIZON):
    """The conditions that hold after 800 sweeps, where the rounding of a backup is 40 units."""
    relative = change / scale if relative is None else relative
    ranges, estimate = Ranges(0, change, smallest, scale), Estimate(0, 1, smallest, scale, horizon)
    numbers = ranges, 40 * UNIT * scale, horizon, relative, estimate, change, 800
    reading = Reading(
        *(
            type(x)(*map(jnp.float64, x)) if isinstance(x, tuple) else jnp.float64(x)
            for x in numbers
        )
    )
    now = Progress(reading, Tolerance(jnp.float64(tol), jnp.float64(1)))
    conditions = {
        "floor": now.is_at_floor,
        "allowance": now.is_all_allowance,
        "stopped": now.has_stopped_falling(idle),
        "overflow": now.has_overflowed,
    }
    return {name for name, holds in conditions.items() if holds}


def test_a_change_below_one_rounding_is_the_floor():
    assert met(change=UNIT / 2) == {"floor"}
    assert not met(change=2 * UNIT)


def test_there_is_no_floor_while_a_small_state_still_moves():
    assert not met(change=1e-3, scale=1e15, relative=1e-3)
    assert met(change=1e-3, scale=1e15, relative=UNIT) == {"floor"}


def test_a_change_that_adds_nothing_to_the_bound_leaves_only_its_allowance():
    assert met(change=1e-12, tol=1e-9) == {"allowance"}
    assert not met(change=2e-12, tol=1e-9)


def test_a_change_that_could_be_rounding_is_given_two_horizons_to_fall():
    patience = 2 * HORIZON + 8 + 800 / 8
    assert met(change=400 * UNIT, idle=patience + 1) == {"stopped"}
    assert not met(change=400 * UNIT, idle=patience)
    assert not met(change=1e-9, idle=10**6), "too large to be rounding"


def test_mere_jitter_is_not_waited_for():
    assert met(change=3 * UNIT, idle=109) == {"stopped"}
    assert not met(change=3 * UNIT, idle=108)


@pytest.mark.parametrize("scale", [np.inf, np.nan])
def test_an_overflow_ends_the_run(scale):
    assert "overflow" in met(change=1.0, scale=scale)
    assert not met(change=1.0, scale=1e300, relative=1.0)


def test_a_float32_model_that_mixes_stops_long_before_its_horizon():
    rng = np.random.default_rng(0)
    rows, rewards = np.float32(rng.dirichlet(np.ones(50), (50, 4))), np.float32(rng.random((50, 4)))
    solution = jaxdp.value_iteration(jaxdp.dense_mdp(rows, rewards), 0.999)
    assert solution.converged
    assert solution.sweeps < 100
