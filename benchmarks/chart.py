"""The README's chart: our speed over the fastest peer's, for every row."""

import pathlib

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks import report

_COLOURS = {"forward": "tab:blue", "training": "tab:orange"}
_BAR = 0.4


def draw(races: report.Races, path: pathlib.Path) -> None:
    groups = report.by_group(races)
    most_rows = max(map(len, groups.values()))
    size = max(7, 3.2 * len(groups)), 1.3 + 0.38 * most_rows
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(groups), sharex=True, squeeze=False)[0]
    for axes, (group, rows) in zip(panels, groups.items(), strict=True):
        for place, row in enumerate(rows.values()):
            for index, (direction, race) in enumerate(row.items()):
                found = report.standing(race)
                middle = place + (index - (len(row) - 1) / 2) * _BAR
                bar = axes.barh(
                    middle, found.speed if found else 0, _BAR, color=_COLOURS[direction]
                )
                missing = "failed" if "failure" in race else "no peer"
                label = f"{found.speed:.2f} {found.peer}" if found else missing
                backing = {"facecolor": "white", "linewidth": 0, "pad": 0.3}
                axes.bar_label(bar, [label], padding=2, fontsize=7, bbox=backing)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_ylim(most_rows - 0.5, -0.5)
        axes.margins(x=0.4)
        axes.set_title(group.capitalize())
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=direction) for direction, colour in _COLOURS.items()]
    figure.legend(handles=handles, ncols=2, frameon=False, loc="outside lower center")
    figure.suptitle(f"Speed over the fastest peer (higher is better)\n{report.hardware(races)}")
    figure.savefig(path, dpi=110)
