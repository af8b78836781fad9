import sys

import pytest

from jaxdp.cli import runtime
from jaxdp.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `jaxdp ...` in this process and an empty folder. Gives its status and outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "use_compilation_cache", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxdp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
