"""`jaxdp sweep`."""

import csv
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdp import reference
from jaxdp.cli import sweep_job
from jaxdp.cli.config import read_config
from jaxdp.cli.folder import Folder

MAIN_JOB = Path(__file__).parents[2] / "configs" / "gridworld.toml"


def test_the_main_job_its_files_and_its_guard_against_overwriting(command, compilations):
    status, out, _ = command("sweep", MAIN_JOB)
    assert (status, len(compilations)) == (0, 1)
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
        ("count = 64 }\nslip", "cuont = 64 }\nslip", "axes.gamma.cuont (a range takes start"),
        ("[axes]", "[axes]\ntol = 1e-3", "One value goes above the first table"),
        ("count = 64", "count = 0", "axes.gamma.count"),
        ("stop = 0.999", "stop = 1.5", "gamma must be in [0, 1]"),
        ("stop = 0.5", "stop = 1.5", "slip must be in [0, 1], found 1.5"),
        ("rows = 4", "rows = 2.5", "rows must be a whole number"),
        ("rows = 4", "height = 4", "'height'; its parameters are: rows, cols"),
        ('"gridworld"', '"gridwold"', "did you mean gridworld"),
        ('"value_iteration"', '"vi"', "solvers.0"),
        (", count = 64 }\nslip", " }\nslip", "missing key axes.gamma.count"),
        ("solvers =", "seed = 1\nsolvers =", "seed is for samples"),
        ("solvers =", "temperature = 0\nsolvers =", "temperature must be positive"),
        ("[axes]", "[axes]\nrewards = [1, 'a']", "axes.rewards: an axis cannot mix 1 with 'a'"),
        ("[axes]", "[axes", "not valid TOML"),
    ],
)
def test_a_bad_config_is_named_and_nothing_is_written(command, old, new, message):
    Path("c.toml").write_text(MAIN_JOB.read_text().replace(old, new))
    status, out, err = command("sweep", "c.toml")
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("results").exists()


def saved(folder="o"):
    with np.load(Path(folder, "results.npz")) as arrays:
        return dict(arrays)


CHOICE = '''
import numpy as np, jax.numpy as jnp, jaxdp
PAY = np.array([{pay}])
def make():
    """In state 0, take 1 and end, or wait a step to take PAY."""
    def step(_, state, waits, _event):
        reward = jnp.where(state == 0, 1.0 - waits, jnp.asarray(PAY)[0])
        return 1.0, jnp.where((state == 0) & (waits == 1), 1, 2), reward
    return jaxdp.function_mdp(
        step, None, states=3, num_actions=2, num_events=1, tabulate=False,
        terminal=lambda _, state: state == 2,
    )
'''


def test_policy_changes_are_reported_and_an_edited_model_is_another_job(command, monkeypatch):
    def run(pay, *options):
        monkeypatch.delitem(sys.modules, "choice", raising=False)
        Path("choice.py").write_text(CHOICE.format(pay=pay))
        return command(*options, "--out", "o")

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("c.toml").write_text(
        'model = "choice:make"\nsolvers = ["value_iteration"]\n'
        "[axes]\ngamma = [0.75, 0.25, 0.5, 0.9]"
    )
    status, out, _ = run(2.0, "sweep", "c.toml")
    assert status == 0
    # The actions tie at gamma 1/2, where the first is still optimal.
    assert "changes at 1 of 3 steps along gamma.\n  0.5 to 0.75 (1 state)." in out
    assert saved()["policy_changes/gamma"].tolist() == [1, 0, 0, 0]
    assert run(2.0, "sweep", "c.toml")[:2] == (0, out)
    assert "different config, model" in run(3.0, "sweep", "c.toml")[2]

    solve = "solve", "choice:make", "--gamma", 0.5, "--solver", "value_iteration"
    assert [run(pay, *solve)[0] for pay in (2.0, 2.0, 3.0)] == [0, 0, 2]

    arrays = saved()
    arrays["value_iteration/value"][3, 0] += 1e-5
    np.savez("o/results.npz", **arrays)
    status, out, _ = run(2.0, "sweep", "c.toml")
    assert status == 1
    assert (
        "FAILED: at gamma = 0.9, value_iteration differs from the NumPy reference by 1.0e-05" in out
    )


def test_a_folder_with_another_fingerprint_is_left_alone(command):
    Path("o/results.checkpoints").mkdir(parents=True)
    np.savez("o/results.checkpoints/job.npz", format_version=1, fingerprint="of an older jaxdp")
    status, _, err = command("sweep", MAIN_JOB, "--out", "o")
    assert (status, len(list(Path("o").rglob("*")))) == (2, 2)
    assert "version of jaxdp" in err


def test_an_axis_that_changes_shapes_is_padded_and_can_be_resumed(command, monkeypatch):
    Path("c.toml").write_text(
        'model = "gridworld"\ngamma = 0.9\nsolvers = ["value_iteration"]\n'
        "[axes]\nslip = [0, 0.2, 0.4]\nrows = [3, 2]"
    )
    checkpoint = Folder.checkpoint

    def interrupt(folder, begin, end, arrays):
        checkpoint(folder, begin, end, arrays)
        if arrays["value_iteration/value"].shape[1] == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(sweep_job, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Folder, "checkpoint", interrupt)
        assert command("sweep", "c.toml", "--out", "o")[0] == 130
    status, out, err = command("sweep", "c.toml", "--out", "o")
    assert (status, "Continuing" in err, "in 2 groups by rows" in out) == (0, True, True)
    arrays = saved()
    assert (arrays["group"].tolist(), len(arrays["states/1"])) == ([[0, 1]] * 3, 8)
    for i, j in np.ndindex(3, 2):
        exact, _ = reference.policy_iteration(*reference.gridworld(3 - j, 4, 0.2 * i), 0.9)
        padded = np.r_[exact, [np.nan] * 4 * j]
        np.testing.assert_allclose(arrays["value_iteration/value"][i, j], padded, atol=1e-6)


def test_maps_side_by_side_with_temperatures_share_a_program(command, compilations):
    Path("c.toml").write_text(
        'model = "text_map"\ngamma = 0.5\nproduct = false\nsolvers = ["value_iteration"]\n'
        "[parameters]\nslip = 0\nstep_reward = 0\n"
        '[axes]\nlayout = [["SG"], ["GS"]]\nTemperature = [1, 0.5]'
    )
    assert (command("sweep", "c.toml", "--out", "o")[0], len(compilations)) == (0, 1)
    for i, temperature in enumerate([1, 0.5]):
        goal = np.array([[i, 1 - i]])
        model = reference.gridworld(1, 2, terminal=goal, rewards=goal)
        exact, _ = reference.value_iteration(*model, 0.5, temperature=temperature)
        np.testing.assert_allclose(saved()["value_iteration/value"][i], exact, atol=1e-6)


def test_random_settings_follow_their_seed_and_seeds_stay_integers(command):
    Path("seeded.py").write_text(
        "import jax, jaxdp\ndef make(seed, temperature):\n"
        "    paid = temperature * jax.random.uniform(jax.random.key(seed))\n"
        "    return jaxdp.dense_mdp([[[1.0]]], paid.reshape(1, 1))"
    )
    text = (
        'model = "seeded:make"\nsamples = {}\nseed = {}\nsolvers = ["value_iteration"]\n[axes]\n'
        'gamma = {{ start = 0.01, stop = 0.9, spacing = "log" }}\n'
        "seed = [1, 9007199254740993]\ntemperature = [-2]"
    )

    def gammas(samples, seed):
        Path("c.toml").write_text(text.format(samples, seed))
        return read_config(Path("c.toml")).gammas

    many = gammas(4000, 1)
    assert np.median(many) == pytest.approx(np.sqrt(0.01 * 0.9), rel=0.15)
    assert (gammas(6, 2) != many[:6]).all()
    assert (gammas(6, 1) == many[:6]).all()
    status, out, _ = command("sweep", "c.toml", "--out", "o")
    assert (status, "6 of 6 settings share an optimal policy" in out) == (0, True)
    arrays = saved()
    assert set(arrays["axis/seed"].tolist()) == {1, 2**53 + 1}
    paid = np.array([-2 * jax.random.uniform(jax.random.key(x)) for x in arrays["axis/seed"]])
    np.testing.assert_allclose(
        arrays["value_iteration/start_value"], paid / (1 - many[:6]), atol=1e-6
    )


def test_a_robust_model_is_solved_and_shown_though_the_reference_cannot_check_it(command):
    Path("robust.py").write_text(
        "import jaxdp\ndef make(radius):\n"
        "    bet = jaxdp.dense_mdp([[[0.5, 0.5]]] * 2, [[0.0], [1.0]])\n"
        "    return jaxdp.robust_mdp(bet, radius)"
    )
    Path("c.toml").write_text(
        'model = "robust:make"\ngamma = 0.5\nsolvers = ["value_iteration"]\n'
        "[axes]\nradius = [0.0, 0.2]\n[show]\nradius = 0.1"
    )
    status, out, _ = command("sweep", "c.toml", "--out", "o")
    assert (status, "not checked" in out, "policy at radius = 0.1" in out) == (0, True, True)
    # Nature moves half of the radius from the state that pays, and gamma / (1 - gamma) is 1.
    np.testing.assert_allclose(saved()["value_iteration/start_value"], [0.5, 0.4], atol=1e-6)
