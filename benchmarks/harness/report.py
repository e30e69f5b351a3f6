"""Stored results as text: a race's lines, a summary, and the manual's tables."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Mapping

from benchmarks.harness.results import CLIFFS, COPY, MATMUL, OURS, UNCOUNTED, Record, row_of

Races = Mapping[str, Record]

DIRECTIONS = ("forward", "training")
_CLIFF, _LAUNCH_MS = 1.1, 0.005  # A cliff takes so many times as long, and a launch more.
_RATES = {"tflop_per_s": ("TFLOP/s", MATMUL), "tb_per_s": ("TB/s", COPY)}


@dataclasses.dataclass(frozen=True)
class Standing:
    ms: float
    peer: str
    peer_ms: float

    @property
    def speed(self) -> float:
        return self.peer_ms / self.ms


def standing(race: Record | None) -> Standing | None:
    """Ours against the fastest peer that agrees with it."""
    entrants = race.get("entrants", {}) if race else {}
    times = {n: r["ms"] for n, r in entrants.items() if r["agrees"] and not n.startswith(OURS)}
    if not times:
        return None
    peer = min(times, key=times.__getitem__)
    return Standing(entrants[OURS]["ms"], peer, times[peer])


def by_group(races: Races) -> dict[str, dict[str, dict[str, Record]]]:
    """The races that have a group, by group, row and direction."""
    groups: dict[str, dict[str, dict[str, Record]]] = collections.defaultdict(dict)
    for name, race in races.items():
        if "group" in race:
            groups[race["group"]].setdefault(row_of(name), {})[name.rpartition("/")[2]] = race
    return groups


def mean_speed(rows: Mapping[str, Races], direction: str) -> float | None:
    races = [row[direction] for row in rows.values() if direction in row]
    speeds = [s.speed for race in races if UNCOUNTED not in race and (s := standing(race))]
    return statistics.geometric_mean(speeds) if speeds else None


def hardware(races: Races) -> str:
    return "; ".join(dict.fromkeys(race["hardware"] for race in races.values()))


def describe(race: Record, races: Races) -> str:
    if "failure" in race:
        return f"{race['name']}\n  FAILED: {race['failure']}\n{race['log'][-2000:]}"
    lines = [race["name"]]
    for entrant, record in race["entrants"].items():
        line = f"  {entrant:<18}{record['ms']:9.3f} ms"
        if "peak_mib" in record:
            line += f"{record['peak_mib']:8.0f} MiB"
        for rate, (unit, yardstick) in _RATES.items():
            if rate in record:
                line += f"{record[rate]:8.3g} {unit}"
                if best := races.get(yardstick, {}).get("entrants"):
                    line += (
                        f", {record[rate] / best['XLA'][rate]:.0%} of a {yardstick.split('/')[1]}'s"
                    )
        lines.append(line if record["agrees"] else f"{line}  DISAGREES by {record['error']:.3g}")
        lines += [f"{ms:29.3f} ms  {k[:70]}" for k, ms in record.get("kernel_ms", {}).items()]
    lines += [f"  {entrant:<18}absent: {why}" for entrant, why in race["absent"].items()]
    return "\n".join(lines)


def summarise(races: Races) -> str:
    lines = [*_faults(races), f"Speed over the fastest peer, on {hardware(races)}:"]
    for group, rows in by_group(races).items():
        for direction in DIRECTIONS:
            if mean := mean_speed(rows, direction):
                found = {name: standing(row.get(direction)) for name, row in rows.items()}
                each = ", ".join(f"{name} {s.speed:.2f}" for name, s in found.items() if s)
                lines.append(f"  {group}, {direction}: geometric mean {mean:.2f} ({each})")
    counted = (race for race in races.values() if "group" in race and UNCOUNTED not in race)
    if speeds := [s.speed for race in counted if (s := standing(race))]:
        mean = statistics.geometric_mean(speeds)
        lines.append(f"  all groups: geometric mean {mean:.2f}, and at least {min(speeds):.2f}")
    return "\n".join([*lines, *_cliffs(races)])


def _by_kernels(race: Record) -> Record:
    """A profile has the truer times: a host may take longer to launch a call than it runs."""
    entrants = {
        name: x | {"ms": sum(x.get("kernel_ms", {}).values()) or x["ms"]}
        for name, x in race.get("entrants", {}).items()
    }
    return {"entrants": entrants}


def _cliffs(races: Races) -> Iterator[str]:
    drawn = {name: _by_kernels(race) for name, race in races.items() if name.startswith(CLIFFS)}
    found = {name: s for name, race in drawn.items() if (s := standing(race))}
    steep = {name: s for name, s in found.items() if s.ms > _CLIFF * s.peer_ms + _LAUNCH_MS}
    if found:
        mean = statistics.geometric_mean(s.speed for s in found.values())
        yield f"  {len(found)} ordinary calls: geometric mean {mean:.2f}, and {len(steep)} cliffs"
    for name, s in sorted(steep.items(), key=lambda x: x[1].speed):
        yield f"    {name.partition('/')[2]}: {s.ms:.3f} ms, and {s.peer} {s.peer_ms:.3f}"


def _faults(races: Races) -> Iterator[str]:
    """Whatever leaves a ratio missing, or better than it should be."""
    places = collections.defaultdict(list)
    for name, race in races.items():
        if "failure" in race:
            places[f"FAILED, as {race['failure']}"].append(name)
        for entrant, why in race.get("absent", {}).items():
            if not why.startswith("it "):  # Those are the peer's known limits.
                places[f"{entrant} is absent ({why[:160]})"].append(name)
        for entrant, record in race.get("entrants", {}).items():
            if not record["agrees"]:
                places[f"{entrant} disagrees"].append(f"{name} by {record['error']:.2g}")
            if "note" in record:
                places[f"{entrant} was {record['note'][:160]}"].append(name)
    for fault, names in places.items():
        yield f"{fault}: {', '.join(names) if len(names) <= 8 else f'{len(names)} races'}"


def tables(races: Races) -> str:
    lines = [
        f"On {hardware(races)}. A cell is our time in ms; the fastest peer that agrees with us,",
        "and its time; and our speed over that peer's.",
    ]
    for group, rows in by_group(races).items():
        directions = [d for d in DIRECTIONS if any(d in row for row in rows.values())]
        header = ["Row", "Batch x queries, heads, head size", "Options"]
        table = [header + [d.capitalize() for d in directions], ["---"] * (3 + len(directions))]
        for name, row in rows.items():
            labels = next(iter(row.values()))
            cells = [_cell(row.get(direction)) for direction in directions]
            table.append([name, labels["shape"], labels["options"], *cells])
        means = [mean_speed(rows, direction) for direction in directions]
        table.append(["Geometric mean", "", "", *(f"**{m:.2f}**" if m else "" for m in means)])
        lines += ["", f"### {group.capitalize()}", ""]
        lines += [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join(lines) + "\n"


def _cell(race: Record | None) -> str:
    if race is None:
        return ""
    if "failure" in race:
        return "failed"
    if s := standing(race):
        speed = f"not counted, as {race[UNCOUNTED]}" if UNCOUNTED in race else f"**{s.speed:.2f}**"
        return f"{_ms(s.ms)}; {s.peer} {_ms(s.peer_ms)}; {speed}"
    return f"{_ms(race['entrants'][OURS]['ms'])}; no peer"


def _ms(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 99.95 else f"{ms:#.3g}"
