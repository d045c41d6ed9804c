"""`octavo bench kernels` and `octavo bench model`."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import typer

from octavo.arguments import choice, integer, refusal
from octavo.cli.flags import engine_flags
from octavo.engine.config import EngineConfig, check_device_name

JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]
PlotFile = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Also draw them: .png, .svg or .pdf.")]


def kernels(
    suite: Annotated[list[str] | None, typer.Option(help="Run only this suite. May be repeated.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Check the kernels against FP64, and time them beside torch's."""
    check_device_name(device)
    from octavo.bench.kernels import SUITES, measure
    from octavo.bench.report import Report
    from octavo.engine.startup import resolve_device

    for name in suite or ():
        choice("--suite", name, list(SUITES))
    target = resolve_device(device)
    report = Report("kernels", target, {"suites": suite or list(SUITES)}, json_file, plot_file)
    report.collect(measure(suite or None, target), "Measuring kernels")


@engine_flags
def model(
    prefill: Annotated[
        list[str] | None,
        typer.Option(metavar="TOKENS", help="A prompt length. May be repeated. On a GPU: 8192 and 61440."),
    ] = None,
    decode: Annotated[
        list[str] | None,
        typer.Option(metavar="BATCHxCONTEXT", help="A decode case. May be repeated. On a GPU: 1x4096."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Timings per case; the median is reported.")] = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Also rank each case's kernels by time.")] = False,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also run transformers, in turns with Octavo, and compare the logits.")
    ] = False,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
    *,
    config: EngineConfig,
) -> None:
    """Measure loading, prefill and decode through the engine. Naming any case replaces the default ones."""
    lengths = [_counts("--prefill", case, "8192")[0] for case in _listed(prefill)]
    batches = [(counts[0], counts[1]) for case in _listed(decode) for counts in [_counts("--decode", case, "1x4096")]]
    integer("--repeats", repeats, 1, 1000)
    from octavo.bench.model import Cases, measure
    from octavo.bench.report import Report
    from octavo.engine.startup import resolve_device

    settings = {**dataclasses.asdict(config), "repeats": repeats}
    report = Report("model", resolve_device(config.device), settings, json_file, plot_file)
    cases = Cases(lengths, batches) if lengths or batches else None
    report.collect(measure(config, cases, repeats=repeats, profile=profile, peers=peers))


def _listed(values: list[str] | None) -> list[str]:
    return [case for value in values or () for case in value.split(",")]


def _counts(flag: str, case: str, example: str) -> list[int]:
    parts = [part.strip() for part in case.lower().split("x")]
    if len(parts) != len(example.split("x")) or not all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts):
        raise refusal(flag, f"of the form {example}, in positive numbers", case)
    return [int(part) for part in parts]
