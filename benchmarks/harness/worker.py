"""The process of one row. Its argument is the file of JSON that `supervisor` writes for it."""

import concurrent.futures
import contextlib
import faulthandler
import importlib
import json
import os
import pathlib
import signal
import sys
from typing import Any

from benchmarks.harness import results
from benchmarks.harness.catalogue import all_races
from benchmarks.harness.gpu_lock import GpuLock
from benchmarks.harness.race import Conditions
from benchmarks.harness.supervisor import WAITING

_RACES_COMPILED_TOGETHER = 8


def run_row(job: dict[str, Any]) -> None:
    known = all_races(job["rows"], job["peers"], job["seed"])
    races = [race for race in known if race.name in job["races"]]
    for race in races:
        race.absent |= job["withdrawn"]
        for module in race.modules:
            with contextlib.suppress(Exception):  # The peer fails again, and is then recorded.
                importlib.import_module(module)
    lock = GpuLock(pathlib.Path(job["locks"]))
    lock.join()
    suspect = pathlib.Path(job["suspect"])
    conditions = Conditions(job["rounds"], job["profile"], lock.exclusive, suspect.write_text)
    pool = concurrent.futures.ThreadPoolExecutor(4)
    for start in range(0, len(races), _RACES_COMPILED_TOGETHER):
        batch = races[start : start + _RACES_COMPILED_TOGETHER]
        for race in batch:
            race.start_compiling(pool, conditions)
        for race in batch:
            race.finish_compiling(conditions)
        if start == 0:
            suspect.with_name(WAITING).touch()
            lock.reserve_memory(job["memory_shares"])
            suspect.with_name(WAITING).unlink()
        for race in batch:
            record = job["races"][race.name] | race.run(conditions)
            results.append(pathlib.Path(job["results"]), record)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # Shows where a row hung.
    status = 0
    try:
        run_row(json.loads(pathlib.Path(sys.argv[1]).read_text()))
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    # An orderly exit would wait for the pool, and hold the GPU's memory for seconds more.
    sys.stderr.flush()
    os._exit(status)
