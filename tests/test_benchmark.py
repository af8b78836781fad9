"""The parts of the benchmark that are meant for a GPU, on whichever device is here."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

from experiments.benchmark import candidates, h100, workloads
from experiments.benchmark.suites import device

_TEXT = """
%rows (a: f64[100,10], i: s32[4,1]) -> f64[4,10] {
  %a = f64[100,10]{1,0} parameter(0)
  %i = s32[4,1]{1,0} parameter(1)
  ROOT %g = f64[4,10]{1,0} gather(%a, %i), offset_dims={1}
}

%one (x: f64[2]) -> f64[2] {
  %x = f64[2]{0} parameter(0)
  ROOT %c = f64[2]{0} copy(%x)
}

%two (y: f64[2]) -> f64[2] {
  %y = f64[2]{0} parameter(0)
  ROOT %f = f64[2]{0} while(%y), condition=%one, body=%one, config={"known_trip_count":{"n":"2"}}
}

ENTRY %main (p: f64[100,10], q: s32[4,1]) -> f64[2] {
  %k = f64[4,10]{1,0} fusion(%p, %q), kind=kLoop, calls=%rows
  %w = f64[2]{0} while(%k), condition=%one, body=%two, metadata={op_name="place1/while"}
  ROOT %b = f64[2]{0} conditional(%w), branch_computations={%one, %two}, metadata={op_name="place2"}
}
"""


def test_a_count_follows_the_trips_of_loops_and_branches():
    count = h100.Program(_TEXT).count(h100.Trips({"place1.0": 5, "place2.1": 1}))
    copies = 6 + 5 * 2 + 2  # The loop's tests, its turns, and the second branch.
    assert count == (1 + copies, 6 + 1, 4 * 10 * 8 + 4 * 4 + copies * 2 * 8)


@pytest.mark.exhaustive
def test_a_loop_under_vmap_turns_until_its_last_lane_ends():
    trips = h100.Trips()
    with h100.labelled(trips):
        jax.vmap(lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0))(np.array([3, 7]))
    assert list(trips.values()) == [7]


_LISTS = workloads.Stored(partial(workloads.random_sparse, 100, 3, 3), 0.9)
_SMALL_RUNS = {
    "lists": partial(device.timed, "small", _LISTS),
    "float32": partial(device.timed, "small", _LISTS, np.float32),
    "many grids": partial(device.many_grids, workloads.GridSweep(3, 3)),
    "ring": device.slow_chain,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", _SMALL_RUNS)
def test_a_small_row_of_the_device_suite_passes_its_own_checks(name):
    assert all("first call" in text for text in _SMALL_RUNS[name]().values())


@pytest.mark.exhaustive
def test_a_candidate_that_crashes_does_not_end_the_suite():
    assert candidates.attempt("no such candidate")["no such candidate"].startswith("FAILED")
