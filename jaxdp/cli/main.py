"""The commands and their options. Exit status: 0 converged, 1 not converged, 2 bad input.

Each command imports its own modules, so that --help and a mistyped option need no JAX.
"""

# ruff: noqa: PLC0415

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxdp.cli.names import Solver, parse_assignments

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""Importing and tracing make millions of objects, and little garbage to collect."""

app = typer.Typer(
    help="Exact dynamic programming for finite Markov decision processes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_CLUSTER = "Several processes (found by itself under Slurm)"
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what an earlier run left in --out.")
]
Coordinator = Annotated[
    str | None,
    typer.Option(
        envvar="JAX_COORDINATOR_ADDRESS", help="HOST:PORT of process 0.", rich_help_panel=_CLUSTER
    ),
]
Count = Annotated[
    int | None,
    typer.Option(envvar="JAX_NUM_PROCESSES", min=1, help="How many.", rich_help_panel=_CLUSTER),
]
Rank = Annotated[
    int | None,
    typer.Option(
        envvar="JAX_PROCESS_ID", min=0, help="This one, from 0.", rich_help_panel=_CLUSTER
    ),
]


@app.command()
def sweep(
    config: Annotated[Path, typer.Argument(help="A TOML file, such as configs/gridworld.toml.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write; by default results/NAME.")
    ] = None,
    overwrite: Overwrite = False,
    coordinator: Coordinator = None,
    num_processes: Count = None,
    process_id: Rank = None,
) -> None:
    """Solve a model at every setting of a config. If interrupted, run it again to continue."""
    from jaxdp.cli import runtime, sweep_job
    from jaxdp.cli.config import read_config
    from jaxdp.cli.sources import find_source

    settings = read_config(config)
    runtime.start(coordinator, num_processes, process_id)
    source = find_source(settings.model, config.parent)
    converged = sweep_job.run(settings, source, out or Path("results", config.stem), overwrite)
    raise typer.Exit(0 if converged else 1)


@app.command()
def solve(
    model: Annotated[
        str, typer.Argument(help="A built-in name, a file, gym:ID, gymnax:ID or module:function.")
    ],
    gamma: Annotated[float | None, typer.Option(help="The discount, from 0 to 1.")] = None,
    horizon: Annotated[
        int | None, typer.Option(min=1, help="Plan this many decisions; gamma is 1 by default.")
    ] = None,
    average: Annotated[
        bool, typer.Option("--average", help="Maximise the reward per step, with no gamma.")
    ] = False,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A parameter of the model. Repeat for more."
        ),
    ] = None,
    rewards: Annotated[
        Path | None, typer.Option(help="A table of rewards, for a table that has none.")
    ] = None,
    solver: Annotated[
        Solver, typer.Option(metavar="NAME", help=f"One of {', '.join(Solver)}.")
    ] = Solver.solve,
    tol: Annotated[float | None, typer.Option(help="The most that any value may be off.")] = None,
    max_iterations: Annotated[int | None, typer.Option(min=0, help="Stop after this many.")] = None,
    report: Annotated[bool, typer.Option("--report", help="Explain and verify the run.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Write the solution, and checkpoints, here.")
    ] = None,
    overwrite: Overwrite = False,
    shard: Annotated[
        bool, typer.Option("--shard", help="Split the model over all devices.")
    ] = False,
    coordinator: Coordinator = None,
    num_processes: Count = None,
    process_id: Rank = None,
) -> None:
    """Solve one model."""
    from jaxdp.cli import runtime, solve_job
    from jaxdp.cli.criterion import Criterion, Request

    if gamma is None and horizon is None and not average:
        raise ValueError("missing option --gamma; or give --horizon or --average")
    runtime.start(coordinator, num_processes, process_id)
    criterion = Criterion.of(gamma, horizon, average)
    parameters = parse_assignments(set_ or []) | ({"rewards": str(rewards)} if rewards else {})
    request = Request(model, parameters, *criterion, solver, tol, max_iterations)
    converged = solve_job.run(
        request, out, overwrite=overwrite, shard=shard, report=report, as_json=json
    )
    raise typer.Exit(0 if converged else 1)


@app.command()
def models() -> None:
    """List the built-in models and their parameters."""
    from jaxdp import envs
    from jaxdp.cli.display import show_models

    show_models({name: getattr(envs, name) for name in envs.__all__})


def main() -> None:
    """Run the command. Bad input ends in a short message."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app()
    except (ValueError, OSError) as error:
        from jaxdp.cli.display import say

        say(f"error: {error}", to_stderr=True)
        sys.exit(2)
    finally:
        gc.set_threshold(*thresholds)
        atexit.register(gc.freeze)  # Spares the interpreter a last search for garbage.
