"""`octavo tune`."""

from pathlib import Path
from typing import Annotated

import typer

from octavo.cli.flags import engine_flags
from octavo.engine.config import EngineConfig


@engine_flags
def tune(
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table to update, in place of the one in the user's cache.")
    ] = None,
    *,
    config: EngineConfig,
) -> None:
    """Find the fastest tiles for a model on this GPU, and store them for later runs. Needs only its config."""
    from octavo.bench import tuning
    from octavo.bench.report import Report
    from octavo.engine.startup import resolve_device

    Report("tune", resolve_device(config.device), {}).collect(tuning.tune(config, output))
