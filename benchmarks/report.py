"""Prints a run's results, and draws the README's chart from them."""

import pathlib
import statistics
from typing import Any

from benchmarks.contenders import OURS
from benchmarks.races import COPY, MATMUL
from benchmarks.workloads import ROWS

Races = dict[str, Any]

_RATES = {"tflop_per_s": ("TFLOP/s", MATMUL), "tb_per_s": ("TB/s", COPY)}


def add_share_of_ceiling(race: dict[str, Any], races: Races) -> None:
    for record in race["entrants"].values():
        for rate, (_, ceiling) in _RATES.items():
            if rate in record and ceiling in races:
                record["share_of_ceiling"] = record[rate] / races[ceiling]["entrants"]["XLA"][rate]


def describe(name: str, race: dict[str, Any]) -> str:
    lines = [name]
    for entrant, record in race["entrants"].items():
        line = f"  {entrant:<18}{record['ms']:9.3f} ms{record['peak_mib']:8.0f} MiB"
        for rate, (unit, _) in _RATES.items():
            if rate in record:
                line += f"{record[rate]:8.3g} {unit}, {record['share_of_ceiling']:.0%} of ceiling"
        lines.append(line if record["agrees"] else f"{line}  DISAGREES by {record['error']:.3g}")
        lines += [f"{ms:29.3f} ms  {k[:70]}" for k, ms in record.get("kernel_ms", {}).items()]
    lines += [f"  {entrant:<18}absent: {why}" for entrant, why in race["absent"].items()]
    return "\n".join(lines)


def _rows(races: Races, direction: str) -> dict[str, dict[str, Any]]:
    found = {row.name: races.get(f"{row.name}/{direction}") for row in ROWS}
    return {name: race["entrants"] for name, race in found.items() if race}


def summarise(races: Races) -> str:
    lines = []
    for direction in ("forward", "training"):
        ratios = {
            name: min(r["ms"] for peer, r in row.items() if OURS not in peer) / row[OURS]["ms"]
            for name, row in _rows(races, direction).items()
            if len(row) > 1
        }
        if ratios:
            each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
            mean = statistics.geometric_mean(ratios.values())
            lines.append(f"Speed against the fastest peer, {direction}: {each}; mean {mean:.2f}")
    return "\n".join(lines)


def draw(results: dict[str, Any], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    rows = _rows(results["races"], "training")
    entrants = list(
        dict.fromkeys(name for row in rows.values() for name in row if "ragged" not in name)
    )
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, entrant in enumerate(entrants):
        rates = [row.get(entrant, {}).get("tflop_per_s", 0) for row in rows.values()]
        width = 0.84 / len(entrants)
        places = [place + (index + 0.5) * width - 0.42 for place in range(len(rows))]
        axes.bar(places, rates, width, label=entrant)
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set_ylabel("TFLOP/s (higher is better)")
    axes.set_title(f"Forward and backward in bfloat16 on {results['hardware']}", pad=22)
    axes.legend(ncols=len(entrants) or 1, frameon=False, loc="center", bbox_to_anchor=(0.5, 1.04))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
