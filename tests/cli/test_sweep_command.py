"""`jaxdp sweep`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from jaxdp import reference

MAIN_JOB = Path(__file__).parents[2] / "configs" / "gridworld.toml"


def test_the_main_job_its_files_and_its_guard_against_overwriting(command):
    status, out, _ = command("sweep", MAIN_JOB)
    assert status == 0
    assert out.count("4,096 of 4,096") == 2
    assert "-6.428 ↓" in out
    folder = Path("results/gridworld")
    assert {path.name for path in folder.iterdir()} == {
        "results.npz",
        "results.csv",
        "start_value.png",
        "iterations.png",
    }
    with np.load(folder / "results.npz") as saved:
        assert (saved["format_version"], json.loads(str(saved["config"]))["model"]) == (
            1,
            "gridworld",
        )
        gamma, slip = saved["axis/gamma"][60], saved["axis/slip"][9]
        expected, _ = reference.policy_iteration(*reference.gridworld(4, 4, slip), gamma)
        np.testing.assert_allclose(saved["value_iteration/value"][60, 9], expected, atol=1e-6)
    with (folder / "results.csv").open() as file:
        row = list(csv.DictReader(file))[60 * 64 + 9]
    assert [
        float(row[key]) for key in ("gamma", "slip", "policy_iteration/start_value")
    ] == pytest.approx([gamma, slip, expected[0]])

    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    status, again, err = command("sweep", MAIN_JOB)
    assert (status, again) == (0, out)
    assert "already holds" in err
    Path("gridworld.toml").write_text(MAIN_JOB.read_text().replace("cols = 4", "cols = 5"))
    status, _, err = command("sweep", "gridworld.toml")
    assert status == 2
    assert "--overwrite" in err
    assert before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_a_users_function_one_axis_and_an_unconverged_setting(command):
    Path("mine.py").write_text(
        "import jaxdp\ndef grid(wind): return jaxdp.envs.gridworld(2, 2, slip=wind)"
    )
    Path("c.toml").write_text(
        '\ufeffModel = "mine:grid"\ngamma = 0.9\nsolvers = ["Value Iteration"]\n'
        "max_iterations = 5\n[Axes]\nwind = [0, 0.5]",
        encoding="utf-8",
    )
    status, out, _ = command("sweep", "c.toml", "--out", "o")
    assert status == 1
    assert "1 x MAX_ITERATIONS, first at wind = 0.5" in out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("solvers", "solver", "unknown key solver"),
        ("count = 64 }\nslip", "cuont = 64 }\nslip", "unknown key axes.gamma.cuont"),
        ("count = 64", "count = 0", "axes.gamma.count"),
        ("stop = 0.999", "stop = 1.5", "gamma must be in [0, 1]"),
        ("stop = 0.5", "stop = 1.5", "slip must be in [0, 1], found 1.5"),
        ("rows = 4", "rows = 2.5", "rows must be a whole number"),
        ("rows = 4", "height = 4", "'height'; its parameters are: rows, cols"),
        ('"gridworld"', '"gridwold"', "did you mean gridworld"),
        ('"value_iteration"', '"vi"', "solvers.0"),
        ("[axes]", "[axes", "not valid TOML"),
    ],
)
def test_a_bad_config_is_named_and_nothing_is_written(command, old, new, message):
    Path("c.toml").write_text(MAIN_JOB.read_text().replace(old, new))
    status, out, err = command("sweep", "c.toml")
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("results").exists()
