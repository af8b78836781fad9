"""`python -m experiments.benchmark`."""

import typer

from experiments.benchmark.command import main

typer.run(main)
