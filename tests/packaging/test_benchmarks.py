"""The benchmark's rows, checks, processes and reports, on the CPU and with no peer installed."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.__main__ import plan_jobs
from benchmarks.harness import chart, masks, measure, report, results, workloads
from benchmarks.harness.catalogue import all_races
from benchmarks.harness.race import Conditions, Race
from benchmarks.harness.races import race_with_peers
from benchmarks.harness.supervisor import Job, Supervisor
from benchmarks.harness.workloads import Workload
from benchmarks.peers.contenders import ours
from benchmarks.peers.support import DEFAULT_PEERS, PEERS
from benchmarks.suites.rows import GROUPS

ROWS = {w.name: w for rows in GROUPS.values() for w in rows}
SMALL = Workload("small", 2, 32, (2, 1), (32, 32), dtype=jnp.float32)


@pytest.fixture(autouse=True)
def constant_inputs(monkeypatch):
    """Random ones take seconds to compile."""
    monkeypatch.setattr(workloads, "_normal", lambda seed, shape, dtype: jnp.ones(shape, dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window": (5, 0), "layout": "packed", "lognormal": (2, 1)},
        {"window": (3, 2), "layout": "padded"},
        {"layout": "cache", "new_tokens": (4, 1), "shortest": 9, "window": (6, 0)},
        {"mask": masks.blocks(8, share=0.3)},
    ],
)
def test_pairs_are_those_that_our_call_attends(options):
    w = dataclasses.replace(SMALL, **options)

    def weights():
        x = w.inputs()
        one_hot = jnp.broadcast_to(jnp.eye(32)[None, :, None], x["value"].shape)
        return ours(w, x | {"value": one_hot})

    assert np.count_nonzero(jax.jit(weights)()) == w.pairs * w.heads[0]


@pytest.mark.parametrize(
    ("mask", "query", "keys"),
    [
        (masks.causal(), 2, [0, 1, 2]),
        (masks.window(3), 9, [7, 8, 9]),
        (masks.prefix(4, 4), 1, [0, 1, 2, 3]),
        (masks.images(1, count=2, size=8), 9, [*range(8, 16)]),
        (masks.frames(4), 4, [*range(8)]),
        (masks.answers(prompt=2, size=3), 9, [0, 1, 8, 9]),
        (masks.blocks(4, share=0), 9, [8, 9, 10, 11]),
    ],
)
def test_a_mask_shows_the_keys_that_it_describes(mask, query, keys):
    array = np.asarray(jax.jit(mask.array, static_argnums=0)((2, 2, 16)))
    assert np.flatnonzero(array[-1, -1, query]).tolist() == keys
    assert mask.pairs((2, 2, 16)) == array.sum()


def test_every_sequence_has_pages_of_its_own():
    w = dataclasses.replace(SMALL, batch=5, layout="cache", page_size=4, shortest=1)
    x = jax.device_get(jax.jit(w.inputs)())
    used = x["page_table"][np.arange(0, 32, 4) < x["lengths"][:, None]].tolist()
    assert len(set(used)) == len(used) and max(used) < len(x["key"]) and used != sorted(used)


def test_a_window_bounds_the_bytes_read():
    assert ROWS["decode_window"].cache_bytes() == 128 * 1024 * 8 * 256 * 2


def test_peers_refuse_what_they_would_compute_wrongly():
    def takers(row, training):
        absent = race_with_peers(ROWS[row], PEERS, training).absent
        return {name for name in PEERS if not absent.get(name, "").startswith("it ")}

    assert takers("sinks", True) == takers("reproducible", True) == {"FA4"}
    assert "jax.nn" in takers("reproducible", False)
    assert takers("dropout", True) == {"FA2", "torch"}
    assert takers("mixed", False) == {"FA3", "FA3-split", "FA4"}
    assert takers("mla_decode", False) == set()
    assert takers("llama", False) - takers("llama", True) == {"FA3-torch"}
    assert "FA4" in takers("mask_images", True) - takers("pair", True)


def test_short_calls_share_a_dispatch():
    def copies(row, training):
        return race_with_peers(ROWS[row], [], training).copies

    assert copies("mask_blocks", False) == copies("gpt2", False) == copies("decode", False) == 6
    assert copies("llama", False) == copies("gpt2", True) == 1


def test_a_race_against_peers_that_widen_their_pool_is_in_no_mean():
    def record(race, peer_ms):
        times = {results.OURS: 1, "FA3": peer_ms}
        return {
            "entrants": {n: {"ms": ms, "agrees": True} for n, ms in times.items()},
            **race.labels,
        }

    races = {x.name: x for x in all_races("benchmarks.suites.rows", [])}
    found = {
        name: record(races[name], ms)
        for name, ms in [("decode/forward", 2), ("decode_fp8/forward", 5)]
    }
    assert report.mean_speed(report.by_group(found)["serving"], "forward") == pytest.approx(2)


def test_a_group_is_planned_as_a_process_for_each_row():
    races = all_races("benchmarks.suites.rows", DEFAULT_PEERS)
    assert len({race.name for race in races}) == len(races)
    yardsticks, *jobs = plan_jobs(races, "group:masks", "a GPU")
    assert list(yardsticks.races) == [results.MATMUL, results.COPY]
    assert [list(job.races) for job in jobs] == [
        [f"{w.name}/forward", f"{w.name}/training"] for w in GROUPS["masks"]
    ]


def test_a_race_survives_peers_that_are_wrong_or_fail():
    entrants = {
        results.OURS: lambda x: x + x,
        "right": lambda x: 2 * x,
        "wrong": lambda x: x,
        "not a number": lambda x: x * jnp.nan,
        "broken": lambda x: x.missing,
    }
    race, conditions = Race("row/forward", lambda: jnp.arange(4.0), entrants), Conditions(rounds=1)
    with ThreadPoolExecutor(1) as pool:
        race.start_compiling(pool, conditions)
        race.finish_compiling(conditions)
    record = race.run(conditions)
    assert [r["agrees"] for r in record["entrants"].values()] == [True, True, False, False]
    assert record["absent"]["broken"].startswith("AttributeError")
    assert report.standing(record).peer == "right"


# Stands in for `benchmarks.harness.worker`. The name of its race says what it does.
WORKER = """
import json, os, pathlib, sys, time
from benchmarks.harness import gpu_lock
from benchmarks.harness import results

job = json.loads(pathlib.Path(sys.argv[1]).read_text())
(name,) = job["races"]
locks = pathlib.Path(job["locks"])
lock, record = gpu_lock.GpuLock(locks), {"name": name, "absent": job["withdrawn"]}
ticks = locks / "ticks"
lock.join()
if name == "raises":
    raise ValueError("the reason")
if name == "hangs":
    time.sleep(60)
if name == "bad peer" and not job["withdrawn"]:
    pathlib.Path(job["suspect"]).write_text("peer")
    os._exit(3)
if name == "waits":
    pathlib.Path(job["suspect"]).with_name("waiting").touch()
    time.sleep(4)
if name == "ticks":
    while not (locks / "done").exists():
        with ticks.open("a") as file:
            file.write(".")
        time.sleep(0.001)
if name == "dies while timed":
    while not ticks.exists():
        time.sleep(0.01)
    with lock.exclusive():
        time.sleep(0.1)
        before = ticks.stat().st_size
        time.sleep(0.2)
        record["ticks"] = ticks.stat().st_size - before
        results.append(pathlib.Path(job["results"]), record)
        (locks / "done").touch()
        os._exit(1)
results.append(pathlib.Path(job["results"]), record)
"""


def supervise(path, names, time_limit=60):
    supervisor = Supervisor(path, {}, 2, time_limit, print, (sys.executable, "-c", WORKER))
    supervisor.run([Job({name: {"name": name}}) for name in names])
    return results.merge([path])


def test_a_crash_loses_only_its_row_or_its_peer(tmp_path):
    records = supervise(tmp_path / "run.jsonl", ["raises", "bad peer", "fine"])
    assert "ValueError: the reason" in records["raises"]["log"]
    assert records["bad peer"]["absent"] == {"peer": "the process ended with status 3 in peer"}
    assert records["fine"] == {"name": "fine", "absent": {}}


def test_a_hung_row_is_ended(tmp_path):
    records = supervise(tmp_path / "run.jsonl", ["hangs"], time_limit=0.3)
    assert records["hangs"]["failure"] == "the process passed its time limit"


def test_waiting_for_memory_is_no_hang(tmp_path):
    assert "failure" not in supervise(tmp_path / "run.jsonl", ["waits"], time_limit=3)["waits"]


def test_others_stand_still_while_a_row_is_timed_and_outlive_it(tmp_path):
    records = supervise(tmp_path / "run.jsonl", ["ticks", "dies while timed"])
    assert records["dies while timed"]["ticks"] == 0
    assert "failure" not in records["ticks"]


def test_stored_runs_are_merged_and_reported(tmp_path):
    def store(run, name, times):
        entrants = {n: {"ms": ms, "agrees": n != "wrong", "error": 1} for n, ms in times.items()}
        labels = {"group": "dense", "shape": "S", "options": "O", "hardware": "a GPU"}
        results.append(tmp_path / run, {"name": name, "entrants": entrants, "absent": {}, **labels})

    store("1.jsonl", "a/forward", {"jax_fattn": 9, "FA4": 1})
    store("1.jsonl", "b/forward", {"jax_fattn": 1, "FA3": 8, "jax_fattn ragged": 0.5})
    store("2.jsonl", "a/forward", {"jax_fattn": 2, "FA4": 1, "FA3": 3, "wrong": 0.1})
    store("2.jsonl", "a/training", {"jax_fattn": 121.4})
    results.append(tmp_path / "2.jsonl", {"name": "b/forward", "failure": results.CUT_OFF})
    with (tmp_path / "2.jsonl").open("a") as file:
        file.write('{"name": "cut o')
    races = results.merge([tmp_path])
    assert "| a | S | O | 2.00; FA4 1.00; **0.50** | 121; no peer |" in report.tables(races)
    assert "| Geometric mean |  |  | **2.00** |  |" in report.tables(races)
    assert "wrong disagrees: a/forward" in report.summarise(races)
    assert "all groups: geometric mean 2.00, and at least 0.50" in report.summarise(races)
    chart.draw(races, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_chart_of_lengths_has_a_line_for_each_peer_that_agrees():
    def race(**rates):
        entrants = {n: {"tflop_per_s": x, "agrees": n != "wrong"} for n, x in rates.items()}
        return {"entrants": entrants, "hardware": "a GPU"}

    races = {
        "causal_128_2048/forward": race(jax_fattn=5, FA4=4, wrong=9),
        "causal_128_64/forward": race(jax_fattn=2),
        "causal_128_128/forward": {"failure": "", "hardware": "a GPU"},
        "full_128_64/forward": race(jax_fattn=7),
    }
    assert chart.rates_by_length(races, "forward") == {
        "jax_fattn": [(64, 2), (2048, 5)],
        "FA4": [(2048, 4)],
    }


@pytest.mark.parametrize("blocks", [False, True])
def test_a_sample_leaves_out_the_start_of_the_first_call(blocks, monkeypatch):
    """The device starts after five seconds, and takes two for each call."""
    clock = {"host": 0, "device": 5}

    def wait_for(end):
        clock["host"] = max(clock["host"], end)

    def call():
        clock["device"] = max(clock.values()) + 2
        wait_for(clock["device"] * blocks)
        return clock["device"]

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock["host"]))
    monkeypatch.setattr(jax, "block_until_ready", wait_for)
    assert measure.steady_seconds(call, repeats=2) == 2
