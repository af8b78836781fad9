"""What importing the package does."""

import subprocess
import sys

import pytest

import jaxdp


def test_every_name_loads_without_the_libraries_of_the_command_and_the_report():
    libraries = "duckdb matplotlib pandas pydantic rich scipy tqdm typer xarray"
    program = "import sys; from jaxdp import *; solve, sweep_dataset; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not set(libraries.split()) & set(modules)


def test_names_are_listed_and_others_are_missing():
    assert {"solve", "envs", *jaxdp.__all__} <= set(dir(jaxdp))
    with pytest.raises(AttributeError, match="no attribute 'slove'"):
        _ = jaxdp.slove
