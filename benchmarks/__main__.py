"""Times jax_fattn beside every peer that is installed, on one GPU."""

import argparse
import contextlib
import os
import pathlib
import re
import signal
import time

import jax

from benchmarks.harness import chart, report, results
from benchmarks.harness.catalogue import all_races
from benchmarks.harness.race import Race
from benchmarks.harness.supervisor import Job, Supervisor
from benchmarks.peers.support import DEFAULT_PEERS, PEERS
from jax_fattn._ffi.hardware import local_gpu

_BYTES_FOR_A_ROW = 11 * 2**30


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "filter",
        nargs="?",
        default="^(?!engines|few queries|mask costs|list lengths|portable|derivatives|cliffs)",
        help="a regular expression for race names. 'group:masks' is a group, and 'group:' all",
    )
    add("--peers", nargs="*", choices=PEERS, default=DEFAULT_PEERS, help="only these peers")
    add("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    add("--rows", default="benchmarks.suites.rows", help="the module whose GROUPS are the rows")
    add("--processes", type=_positive, default=12, help="rows at once")
    add("--time-limit", type=_positive, default=200, help="seconds for a row to give a result")
    add("--rounds", type=_positive, default=9)
    add("--seed", type=int, default=0, help="it draws the calls of the races named cliffs")
    add("--profile", action="store_true", help="also time each kernel")
    add("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    add("--report", nargs="+", type=pathlib.Path, help="only report these stored runs or folders")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _cut_off(number: int, frame: object) -> None:
    """Lets the run end its processes, and report what it has."""
    signal.signal(number, signal.SIG_IGN)  # `timeout` signals twice.
    raise KeyboardInterrupt


def plan_jobs(races: list[Race], pattern: str, hardware: str) -> list[Job]:
    def is_chosen(race: Race) -> bool:
        names = [race.name, *([f"group:{race.labels['group']}"] if race.labels else [])]
        return any(re.search(pattern, name) for name in names)

    chosen = {race.name for race in races if is_chosen(race)}
    if chosen and hardware != "cpu":
        chosen |= {results.MATMUL, results.COPY}
    rows: dict[str, dict[int, Race]] = {}
    for place, race in enumerate(races):
        if race.name in chosen:
            # Races outside the groups have no slow peers, so each family shares a process.
            row = results.row_of(race.name) if race.labels else race.name.partition("/")[0]
            rows.setdefault(row, {})[place] = race

    def urgency(row: dict[int, Race]) -> int:
        """The yardsticks show a sick card at once. The slowest to compile must not come last."""
        first = next(iter(row.values()))
        return 0 if first.name == results.MATMUL else 1 if "Flex" in first.outside_jax else 2

    return [
        Job(
            {
                race.name: {"name": race.name, "place": place, "hardware": hardware, **race.labels}
                for place, race in row.items()
            },
            runs_alone=any(race.runs_alone for race in row.values()),
        )
        for row in sorted(rows.values(), key=urgency)
    ]


def run_races(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> pathlib.Path:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    gpu = local_gpu()
    if gpu is None and os.environ.get("JAX_PLATFORMS") != "cpu":
        parser.error(
            "JAX sees no CUDA device. To try small --rows without one, set JAX_PLATFORMS=cpu"
        )
    peers = [peer for peer in arguments.peers if peer not in arguments.without]
    hardware = f"{gpu}, JAX {jax.__version__}" if gpu else "cpu"
    jobs = plan_jobs(all_races(arguments.rows, peers, arguments.seed), arguments.filter, hardware)
    if not jobs:
        parser.error(f"no race matches {arguments.filter!r}")
    settings = {name: getattr(arguments, name) for name in ("rows", "rounds", "profile", "seed")}
    memory_bytes = gpu.memory_bytes if gpu else None
    settings |= {"peers": peers, "memory_shares": max(1, (memory_bytes or 0) // _BYTES_FOR_A_ROW)}
    path = arguments.out / time.strftime("run-%Y%m%d-%H%M%S.jsonl")
    print(f"{len(jobs)} rows on {hardware}. Results go to {path}.", flush=True)
    start, finished = time.monotonic(), {}

    def announce(record: results.Record) -> None:
        finished[record["name"]] = record
        print(f"[{time.monotonic() - start:3.0f} s]", report.describe(record, finished), flush=True)

    signal.signal(signal.SIGTERM, _cut_off)
    with contextlib.suppress(KeyboardInterrupt):
        Supervisor(path, settings, arguments.processes, arguments.time_limit, announce).run(jobs)
    recorded = results.merge([path])
    for job in jobs:
        for name in job.races.keys() - recorded.keys():
            failure = {"failure": results.CUT_OFF, "log": ""}
            results.append(path, job.races[name] | failure)
    return path


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    for path in arguments.report or []:
        if not path.exists():
            parser.error(f"{path} does not exist")
    arguments.out.mkdir(parents=True, exist_ok=True)
    races = results.merge(arguments.report or [run_races(parser, arguments)])
    if not races:
        parser.error("there are no stored results")
    if arguments.report:
        print(*(report.describe(race, races) for race in races.values()), sep="\n")
    print(report.summarise(races), flush=True)
    if report.by_group(races):
        (arguments.out / "tables.md").write_text(report.tables(races))
        chart.draw(races, arguments.out / "chart.png")
        print(f"Wrote tables.md and chart.png to {arguments.out}.")
    if chart.rates_by_length(races, "forward"):
        chart.draw_lengths(races, arguments.out / "lengths.png")
    density = {n: r for n, r in races.items() if "costs, density" in n and "failure" not in r}
    if density:
        chart.draw_density(density, arguments.out / "density.png")
    return any("failure" in race for race in races.values())


if __name__ == "__main__":
    raise SystemExit(main())
