"""The average reward and the finite horizon, in both commands."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from jaxdp import reference

INVENTORY = np.array([67, 129, 194, 227]) / 16
"""Puterman's values with three decisions to go."""


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_solving_the_average_reward(command):
    status, out, _ = command("solve", "forest", "--average", "--out", "o")
    assert status == 0
    assert "average reward" in out
    assert [float(row["gain"]) for row in rows("o/solution.csv")] == pytest.approx([3.24] * 3)
    result = json.loads(command("solve", "forest", "--average", "--out", "o", "--json")[1])
    assert [result["gain"], *result["gains"]] == pytest.approx([3.24] * 4)
    assert command("solve", "forest", "--horizon", 2, "--out", "o")[0] == 2


def test_solving_a_finite_horizon(command):
    status, out, _ = command("solve", "inventory", "--horizon", 3, "--json", "--out", "o")
    result = json.loads(out)
    assert (status, result["policy"][0], np.shape(result["value"])) == (0, [3, 0, 0, 0], (4, 4))
    assert "guarantee" not in result
    table = rows("o/solution.csv")
    assert [row["period"] for row in table] == list("000011112222")
    assert [float(row["value"]) for row in table[:4]] == pytest.approx(INVENTORY)
    assert "4.1875" in command("solve", "inventory", "--horizon", 3)[1]


@pytest.mark.exhaustive
def test_sweeping_the_average_reward(command):
    Path("c.toml").write_text('model = "forest"\naverage = true\n[axes]\nfire = [0.1, 0.3, 0.95]')
    status, out, _ = command("sweep", "c.toml")
    assert status == 0
    assert "reference on 3 settings" in out
    assert "changes at 1 of 2 steps along fire" in out
    # Waiting earns 4 (1 - fire)^2. Cutting the middle-aged forest earns 1 in each cycle.
    gains = [float(row["solve/start_value"]) for row in rows("results/c/results.csv")]
    assert gains == pytest.approx([3.24, 1.96, 0.05 / 1.05])


def test_sweeping_the_horizon(command):
    Path("c.toml").write_text('model = "inventory"\n[axes]\nhorizon = [1, 3]\ngamma = [0.5, 1]')
    status, out, _ = command("sweep", "c.toml")
    assert status == 0
    assert "reference on 4 settings" in out
    assert "changes at 2 of 2 steps along horizon" in out
    with np.load("results/c/results.npz") as saved:
        np.testing.assert_allclose(saved["solve/value"][1, 1], INVENTORY)


def test_the_reference_finds_the_gain_of_each_class():
    transitions = np.array([[[0, 0.25, 0.5], [1, 0, 0]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    gains, bias, policy = reference.average_reward(transitions, np.array([[-9, 1], [4, 4], [1, 1]]))
    np.testing.assert_allclose([gains, bias], [[1.5, 4, 1], [-10.5, 0, 0]], atol=1e-12)
    assert policy[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "missing option --gamma"),
        (["--average", "--gamma", 0.9], "takes neither a gamma nor a horizon"),
        (["--average", "--report"], "the average reward takes no report"),
        (["--average", "--solver", "value_iteration"], "value_iteration cannot be chosen"),
        (["--horizon", 3, "--tol", 0.1], "a finite horizon takes no tol"),
    ],
)
def test_options_that_do_not_apply_are_refused(command, options, message):
    status, _, err = command("solve", "forest", *options)
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("average = true\n[axes]\ngamma = [0.5]", "takes neither a gamma nor a horizon"),
        ("average = true\ntemperature = 1\n[axes]\nfire = [0.5]", "takes no temperature"),
        ("horizon = 2\n[axes]\nhorizon = [1]", "give horizon once"),
        ("[axes]\nhorizon = [1, 2.5]", "whole numbers from 1 up, found [1.0, 2.5]"),
    ],
)
def test_keys_that_do_not_apply_are_refused(command, text, message):
    Path("c.toml").write_text(f'model = "forest"\n{text}')
    status, _, err = command("sweep", "c.toml")
    assert status == 2
    assert message in err


@pytest.mark.one_in(3)
@pytest.mark.parametrize("criterion", [("--horizon", 2), ("--average",), ("--gamma", 0.5)])
def test_a_finished_solve_is_printed_again_and_left_alone(command, criterion):
    job = "solve", "forest", *criterion, "--json", "--out", "o"
    first = command(*job)
    written = Path("o/solution.npz").stat().st_mtime_ns
    status, out, err = command(*job)
    assert (status, out, "already holds" in err) == (0, first[1], True)
    assert Path("o/solution.npz").stat().st_mtime_ns == written
