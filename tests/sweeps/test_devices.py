"""Several devices. JAX fixes their number when it starts, so this needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.exhaustive
def test_sweeps_and_sharded_models_on_four_devices():
    command = [sys.executable, "-m", "tests.sweeps.on_four_devices"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
