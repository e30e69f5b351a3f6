"""Times jax_fattn beside every peer that is installed, on one GPU."""

import argparse
import concurrent.futures
import functools
import json
import pathlib
import re
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import measure, report
from benchmarks.contenders import MISSING, OURS, ours
from benchmarks.decoder import DecoderRace
from benchmarks.engines import engine_races
from benchmarks.few_queries import few_query_races
from benchmarks.races import COPY, MATMUL, all_races, race_of
from benchmarks.workloads import Workload
from jax_fattn._hardware import local_gpu


def time_first_call() -> dict[str, float]:
    """Of a training step. Its plans are built in the first call, after XLA has compiled."""
    row = Workload("first", 3, 1536, (6, 2), (96, 96), causal=True)
    race = race_of(row, {OURS: ours}, training=True)
    inputs = jax.block_until_ready(race.make_inputs())
    step = jax.jit(race.entrants[OURS])
    call = functools.partial(step, inputs)
    return {
        "trace_and_compile_s": measure.seconds(step.lower(inputs).compile),
        "first_call_s": measure.seconds(call),
        "second_call_s": measure.seconds(call),
    }


def compile_races(pattern: str) -> list[Any]:
    known: list[Any] = [*all_races(), *engine_races(), *few_query_races(), DecoderRace()]
    races = [r for r in known if r.name in (MATMUL, COPY) or re.search(pattern, r.name)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for race in tqdm(races, "compiling", leave=False, disable=None):
            race.start_compiling(pool)
    return races


def run_races(races: list[Any], rounds: int, profile: bool) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for race in tqdm(races, "timing", leave=False, disable=None):
        results[race.name] = race.run(rounds, profile)
        report.add_share_of_ceiling(results[race.name], results)
        tqdm.write(report.describe(race.name, results[race.name]))
    print(report.summarise(results))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter",
        nargs="?",
        default="^(?!engines|few queries)",
        help="a regular expression for race names",
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    arguments = parser.parse_args()
    if (gpu := local_gpu()) is None:
        parser.error("the benchmarks need a CUDA device, and JAX sees none")
    print(f"{gpu}, JAX {jax.__version__}. Peers not installed: {', '.join(MISSING) or 'none'}.")
    results: dict[str, Any] = {"hardware": str(gpu), "jax": jax.__version__, "missing": MISSING}
    results["first_call"] = time_first_call()
    print(results["first_call"])
    races = compile_races(arguments.filter)
    results["races"] = run_races(races, arguments.rounds, arguments.profile)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    report.draw(results, arguments.out / "chart.png")
    print(f"Wrote results.json and chart.png to {arguments.out}.")


if __name__ == "__main__":
    main()
