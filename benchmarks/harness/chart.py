"""The manual's charts."""

import collections
import pathlib
import re

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.harness import report
from benchmarks.harness.results import OURS, UNCOUNTED
from benchmarks.sweeps.mask_costs import SHARES

_COLOURS = {"forward": "tab:blue", "training": "tab:orange"}
_BAR = 0.4
_LENGTHS = (128, 512, 2048, 8192, 32768, 131072)


def draw(races: report.Races, path: pathlib.Path) -> None:
    """Our speed over the fastest peer's, for every row."""
    groups = report.by_group(races)
    most_rows = max(map(len, groups.values()))
    size = max(7, 3.2 * len(groups)), 1.3 + 0.38 * most_rows
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(groups), sharex=True, squeeze=False)[0]
    for axes, (group, rows) in zip(panels, groups.items(), strict=True):
        for place, row in enumerate(rows.values()):
            for index, (direction, race) in enumerate(row.items()):
                found = None if UNCOUNTED in race else report.standing(race)
                middle = place + (index - (len(row) - 1) / 2) * _BAR
                bar = axes.barh(
                    middle, found.speed if found else 0, _BAR, color=_COLOURS[direction]
                )
                missing = "failed" if "failure" in race else race.get(UNCOUNTED, "no peer")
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


def rates_by_length(races: report.Races, direction: str) -> dict[str, list[tuple[int, float]]]:
    """For each entrant, its TFLOP/s on the causal rows of head size 128, by their tokens."""
    rates = collections.defaultdict(list)
    for name, race in races.items():
        if row := re.fullmatch(rf"causal_128_(\d+)/{direction}", name):
            for entrant, record in race.get("entrants", {}).items():
                if record["agrees"]:
                    rates[entrant].append((int(row[1]), record["tflop_per_s"]))
    return {entrant: sorted(points) for entrant, points in rates.items()}


def draw_lengths(races: report.Races, path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    colours = {OURS: "black"}
    for direction, axes in zip(report.DIRECTIONS, figure.subplots(1, 2, sharey=True), strict=True):
        for entrant, points in rates_by_length(races, direction).items():
            colour = colours.setdefault(entrant, f"C{len(colours) - 1}")
            width = 2.2 if entrant == OURS else 1
            axes.plot(*zip(*points, strict=True), ".-", color=colour, lw=width, label=entrant)
        axes.set(title=direction.capitalize(), xlabel="Tokens in a row", xscale="log")
        axes.set_xticks(_LENGTHS, [f"{x:,}" for x in _LENGTHS])
        axes.minorticks_off()
        axes.legend(frameon=False, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="TFLOP/s", ylim=0)
    figure.suptitle(f"Causal attention at head size 128. {report.hardware(races)}", fontsize=9)
    figure.savefig(path, dpi=110)


def draw_density(races: report.Races, path: pathlib.Path) -> None:
    """Time against the share of a mask that is visible."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = dict(zip(report.DIRECTIONS, figure.subplots(1, 2, sharey=True), strict=True))
    for name, race in races.items():
        _, size, direction = name.split("/")
        times = {entrant: record["ms"] for entrant, record in race["entrants"].items()}
        for form, style in (("mask", "o-"), ("block_mask", ".--")):
            relative = [times[f"{form} {share}"] / times["unmasked"] for share in SHARES]
            colour = "tab:blue" if size == "128" else "tab:orange"
            panels[direction].plot(
                SHARES, relative, style, color=colour, label=f"{form}, head size {size}"
            )
    for direction, axes in panels.items():
        axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8, label="in proportion")
        axes.set(title=direction.capitalize(), xlabel="Share of blocks that are visible")
        axes.spines[["top", "right"]].set_visible(False)
    panels["forward"].set_ylabel("Time over the unmasked call's")
    panels["forward"].legend(frameon=False, fontsize=8)
    figure.suptitle(report.hardware(races), fontsize=9)
    figure.savefig(path, dpi=110)
