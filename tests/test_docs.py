"""The README and the manual are true."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxdp
from docs import api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_api_reference_is_current_and_complete():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == api.page()
    assert set(" ".join(api.GROUPS.values()).split()) == set(jaxdp.__all__) - {"envs", "reference"}


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")
    ):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE
            )
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.exhaustive
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    """Python examples, and commands in `bash` blocks. Installing is left to `.ci/run`."""
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "jaxdp": jaxdp, "Path": Path}
    assert not doctest.testfile(
        str(page), module_relative=False, globs=names, encoding="utf-8"
    ).failed
    plt.close("all")
    shutil.copytree(ROOT / "configs", "configs")
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        for line in block.splitlines():
            if not line.startswith("python3 -m venv"):
                words = shlex.split(re.sub(r"^jaxdp", "python -m jaxdp", line))
                subprocess.run(
                    [sys.executable, *words[1:]],
                    env=os.environ | {"PYTHONPATH": str(ROOT)},
                    check=True,
                )
