"""Draws measurements as bars: a panel for each suite and unit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from octavo.bench.measurement import Measurement

INCHES_PER_BAR = 0.22


def draw(suites: Mapping[str, Sequence[Measurement]], title: str, path: Path) -> None:
    panels: dict[tuple[str, str], list[tuple[Measurement, float]]] = {}
    for suite, rows in suites.items():
        for row in rows:
            if row.rate is not None:
                panels.setdefault((suite, row.unit or ""), []).append((row, row.rate))
            elif row.seconds is not None:
                panels.setdefault((suite, "seconds"), []).append((row, row.seconds))
            elif row.error is not None:
                panels.setdefault((suite, "error, %"), []).append((row, 100 * row.error))
    heights = [1 + INCHES_PER_BAR * len(bars) for bars in panels.values()]
    figure = Figure(figsize=(11, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, ((suite, unit), bars) in zip(grid[:, 0], panels.items(), strict=True):
        contenders = list(dict.fromkeys(row.contender for row, _ in bars))
        for contender in contenders:
            own = {place: value for place, (row, value) in enumerate(bars) if row.contender == contender}
            axes.bar_label(axes.barh(list(own), list(own.values()), label=contender), fmt="%.5g", padding=2, size=8)
        axes.set_yticks(range(len(bars)), [row.case for row, _ in bars], size=8, parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_title(suite, loc="left", parse_math=False)
        axes.set_xlabel(unit)
        if len(contenders) > 1:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    figure.savefig(path)
