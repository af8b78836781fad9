"""The command as real processes: killed and resumed, and two in a cluster on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxdp import reference

CONFIG = """
model = "gridworld"
solvers = ["value_iteration"]
chunk_size = 2
[parameters]
rows = 6
cols = 6
[axes]
gamma = { start = 0.5, stop = 0.99, count = 9 }
slip = { start = 0, stop = 0.9, count = 7 }
"""
HANG_AFTER_A_CHECKPOINT = """
import time
from jaxdp.cli import folder, main, sweep_job
sweep_job.CHECKPOINT_SECONDS = 0
write = folder.Folder.checkpoint
def checkpoint(self, begin, end, arrays):
    write(self, begin, end, arrays)
    time.sleep(600 if begin else 0)
folder.Folder.checkpoint = checkpoint
main.main()
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "c.toml").write_text(CONFIG)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    started = []

    def start(*arguments, program=("-m", "jaxdp")):
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "encoding": "utf-8",
        }
        started.append(
            subprocess.Popen(
                [sys.executable, *program, *arguments], cwd=folder, env=environment, **options
            )
        )
        return started[-1]

    start.folder = folder
    yield start
    for process in started:
        process.kill()
        process.communicate()


def finished(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out, err


def check_results(path):
    with np.load(path / "results.npz") as saved:
        gammas, slips, values = (
            saved["axis/gamma"],
            saved["axis/slip"],
            saved["value_iteration/value"],
        )
    for i, j in np.ndindex(9, 7):
        expected, _ = reference.policy_iteration(*reference.gridworld(6, 6, slips[j]), gammas[i])
        np.testing.assert_allclose(values[i, j], expected, atol=1e-6, rtol=0)


def launch_cluster(start, *arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = "--coordinator", address, "--num-processes", "2", "--process-id"
    return [start(*arguments, *flags, rank, **options) for rank in "01"]


def cluster(start, *arguments):
    return [finished(process)[0] for process in launch_cluster(start, *arguments)]


@pytest.mark.parametrize(("option", "status"), [("--help", 0), ("--gama", 2)])
def test_help_and_a_mistyped_option_need_no_jax(start, option, status):
    process = start("solve", option, program=("-X", "importtime", "-m", "jaxdp"))
    _, imports = process.communicate(timeout=60)
    assert (process.returncode, "| typer" in " ".join(imports.split())) == (status, True)
    assert not {"jax", "numpy"} & set(imports.split())


@pytest.mark.exhaustive
def test_a_cluster_ends_on_sigterm(start):
    program = "-c", HANG_AFTER_A_CHECKPOINT
    processes = launch_cluster(start, "sweep", "c.toml", "--out", "ended", program=program)
    while not (start.folder / "ended" / "results.checkpoints" / "0.npz").exists():
        assert processes[0].poll() is None, processes[0].communicate()
        time.sleep(0.1)
    for process in processes:
        process.terminate()
    assert [process.wait(timeout=20) for process in processes] == [-signal.SIGTERM] * 2


@pytest.mark.exhaustive
def test_a_killed_sweep_continues_and_ignores_a_torn_checkpoint(start):
    victim = start("sweep", "c.toml", "--out", "killed", program=("-c", HANG_AFTER_A_CHECKPOINT))
    checkpoints = start.folder / "killed" / "results.checkpoints"
    while len(saved := sorted(checkpoints.glob("[0-9]*.npz"))) < 2:
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.1)
    victim.kill()
    saved[1].write_bytes(saved[1].read_bytes()[:-100])
    _, err = finished(start("sweep", "c.toml", "--out", "killed"))
    assert f"{saved[1].stem} of 63 settings are done" in err
    assert not checkpoints.exists()
    check_results(start.folder / "killed")


@pytest.mark.exhaustive
def test_two_processes_share_a_sweep_and_one_reports(start):
    leader, follower = cluster(start, "sweep", "c.toml", "--out", "shared")
    assert "in 2 processes" in leader
    assert "converged" not in follower
    check_results(start.folder / "shared")


@pytest.mark.exhaustive
def test_two_processes_share_one_model(start):
    leader, _ = cluster(
        start, "solve", "perishable_inventory", "--gamma", "0.99", "--shard", "--out", "split"
    )
    assert "-1603.59742" in leader


CACHED_HOST_CALL = """
import sys, jax, jax.numpy as jnp
from jaxdp.cli import runtime
from jaxdp.unstable import host
runtime.use_compilation_cache()
scale, hits = float(sys.argv[1]), []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
def scaled(x):
    return x * scale
def on_host(x):
    return host.call("__main__:scaled", x, x)
def on_device(x):
    return x + 1
with jax.default_device(jax.devices("cpu")[0]):
    print(jax.jit(on_device)(1.0), any(hits), jax.jit(on_host)(1.0))
"""


@pytest.mark.exhaustive
def test_a_damaged_cache_entry_is_replaced_and_a_cached_program_calls_todays_host(start):
    def run(scale):
        out, err = finished(start(scale, program=("-c", CACHED_HOST_CALL)))
        assert "Error reading" not in err
        return out.split()

    assert run("2") == ["2.0", "False", "2.0"]
    (entry,) = (start.folder / "cache").glob("jit_on_device-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert run("3") == ["2.0", "False", "3.0"]
    assert run("4") == ["2.0", "True", "4.0"]
