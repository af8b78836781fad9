"""`jaxdp solve` and `jaxdp models`."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxdp
from jaxdp.cli import solve_job
from jaxdp.cli.folder import Folder, model_digest
from jaxdp.cli.sources import find_source
from jaxdp.models import capabilities


def test_json_for_a_built_in_model_and_for_gymnasium(command):
    status, out, _ = command("solve", "gridworld", "--gamma", 0.99, "--set", "slip=0.1", "--json")
    result = json.loads(out)
    assert (status, result["status"], result["converged"], result["policy"][14]) == (
        0,
        "CONVERGED",
        True,
        3,
    )
    assert abs(result["value"][0] + 6.42825187) <= result["error_bound"] + 5e-9
    _, out, _ = command("solve", "gym:FrozenLake-v1", "--gamma", 0.99, "--json")
    assert json.loads(out)["start_value"] == pytest.approx(0.54202593)


def test_a_files_labels_stay_plain_text_everywhere(command):
    Path("m.csv").write_text(
        "state,action,next_state,probability,reward\n[red]a\x1b[2J,=go(),*b*,1,2\n"
    )
    status, out, _ = command("solve", "m.csv", "--gamma", 0.5, "--out", "o", "--report")
    assert status == 0
    assert "[red]a\\x1b[2J" in out
    assert "\x1b" not in out
    assert "2.0,'=go()" in Path("o/solution.csv").read_text()
    assert r"\[red\]a" in Path("o/report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected", "message"),
    [
        (
            ["gridworld", "--gamma", 0.99, "--solver", "value_iteration", "--max-iterations", 2],
            1,
            "MAX_ITERATIONS",
        ),
        (["gridworld", "--gamma", 2], 2, "gamma must be in"),
        (["missing.csv", "--gamma", 0.9], 2, "no file or model"),
        (["gym:Nothing-v0", "--gamma", 0.9], 2, "Gymnasium cannot make"),
        (["nowhere:f", "--gamma", 0.9], 2, "cannot import nowhere"),
        (["gridworld", "--gamma", 0.9, "--set", "slip=high"], 2, "slip must hold real numbers"),
        (["gridworld", "--gamma", 0.9, "--num-processes", 2], 2, "--coordinator"),
    ],
)
def test_exit_status(command, arguments, expected, message):
    status, out, err = command("solve", *arguments)
    assert status == expected
    assert message in out + err


def test_an_interrupted_solve_continues_to_the_same_result(command, monkeypatch):
    monkeypatch.setattr(
        solve_job, "CHECKPOINT_WORK", 10 * capabilities.work(jaxdp.envs.gridworld())
    )
    job = (
        "solve",
        "gridworld",
        "--gamma",
        0.99,
        "--set",
        "slip=0.6",
        "--solver",
        "value_iteration",
        "--out",
    )
    assert command(*job, "whole")[0] == 0
    checkpoint = Folder.checkpoint

    def interrupt(folder, begin, end, arrays):
        checkpoint(folder, begin, end, arrays)
        if arrays["sweeps"] == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(Folder, "checkpoint", interrupt)
    assert command(*job, "resumed")[0] == 130
    assert "unfinished run of a different" in command(*job, "resumed", "--tol", 1e-3)[2]
    status, _, err = command(*job, "resumed")
    assert status == 0
    assert "after 20 sweeps" in err
    with np.load("whole/solution.npz") as whole, np.load("resumed/solution.npz") as resumed:
        np.testing.assert_equal(dict(resumed), dict(whole))


def test_models_are_listed(command):
    _, out, _ = command("models")
    assert all(name in out for name in jaxdp.envs.__all__)


def test_a_files_ends_are_named_and_gamma_one_states_its_guarantee(command):
    Path("m.csv").write_text(
        "state,action,next_state,probability\na,x,b,0.5\na,x,typo,0.5\nb,x,a,1"
    )
    Path("r.csv").write_text("state,reward\na,-1\nb,-2")
    job = "solve", "m.csv", "--rewards", "r.csv", "--gamma", 1
    status, out, _ = command(*job)
    assert status == 0
    assert re.search("Ends +'typo' ", out)
    assert "-4, from state 'a'" in out
    assert re.search("contraction guarantee, which does not apply.* expected length", out)
    result = json.loads(command(*job, "--json")[1])
    assert (result["terminal"], "guarantee" in result) == (["typo"], True)
    assert result["value"] == pytest.approx([-4, -6, 0])


def test_short_stretches_lengthen_until_the_solver_sees_its_own_stall(command, monkeypatch):
    monkeypatch.setattr(solve_job, "CHECKPOINT_WORK", 1)
    job = "gridworld", "--set", "slip=0.6", "--solver", "value_iteration", "--gamma", 0.99
    status, out, _ = command("solve", *job, "--tol", 1e-30, "--json")
    result = json.loads(out)
    assert (status, result["status"]) == (1, "PRECISION_LIMIT")
    assert result["error_bound"] < 1e-9


SUBCLASS = """
import jax, jax.numpy as jnp, numpy as np
from jaxdp import MDP, model

class Halve:
    def __call__(self, value):
        return np.asarray(value) * {stay}

@model
class Mine(MDP):
    rewards: jax.Array
    ending: jax.Array
    def expect(self, value):
        return ({onward})[None]

def make():
    return Mine(jnp.ones((1, 1)), jnp.full((1, 1), 0.5))
"""


@pytest.mark.parametrize(
    ("onward", "is_traced"),
    [("value * {stay}", True), ("jax.pure_callback(Halve(), value, value)", False)],
)
def test_an_edit_to_a_subclass_or_to_a_callback_makes_another_job(
    command, monkeypatch, onward, is_traced
):
    def job(stay):
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        Path("edited.py").write_text(SUBCLASS.format(stay=stay, onward=onward.format(stay=stay)))
        return model_digest(find_source("edited:make", Path()).build({}).mdp)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first, again, edited = job(0.5), job(0.5), job(0.25)
    assert (first == again, first == edited) == (is_traced, False)
    if is_traced:
        solve = "solve", "edited:make", "--gamma", 0.5, "--solver", "value_iteration", "--out", "o"
        assert [job(stay) and command(*solve)[0] for stay in (0.5, 0.5, 0.25)] == [0, 0, 2]
