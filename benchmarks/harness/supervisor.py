"""Runs each row in a process, several at once, so that a crash or a hang loses only that row."""

import collections
import contextlib
import dataclasses
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmarks.harness import results
from benchmarks.harness.gpu_lock import GpuLock
from benchmarks.harness.results import Record

_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # The rows already fill the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_OUT_OF_MEMORY = re.compile("out.?of.?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.IGNORECASE)
# A row that hangs while it is timed holds up all the others, so it gets less of the limit.
_SHARE_WHILE_TIMED = 0.2
WAITING = "waiting"  # A row has this file while it waits for memory, which counts against no limit.


@dataclasses.dataclass(frozen=True)
class Job:
    races: Mapping[str, Record]  # For each name, the fields that its record starts with.
    runs_alone: bool = False
    withdrawn: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_retry: bool = False


@dataclasses.dataclass
class _Worker:
    job: Job
    process: subprocess.Popen[bytes]
    folder: pathlib.Path
    finished: dict[str, Record] = dataclasses.field(default_factory=dict)
    seconds: float = 0  # Since its last result, less the time that other rows were timed.
    seconds_timed: float = 0

    def end(self) -> None:
        """Asks first, so that the log gets a traceback."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@dataclasses.dataclass
class Supervisor:
    results_path: pathlib.Path
    settings: Mapping[str, Any]  # Passed on to every worker.
    processes: int
    time_limit: float
    announce: Callable[[Record], None]
    command: Sequence[str] = (sys.executable, "-m", "benchmarks.harness.worker")

    def run(self, jobs: Iterable[Job]) -> None:
        self._waiting = collections.deque(jobs)
        self._running: list[_Worker] = []
        self._lines_read = 0
        self._recorded: set[str] = set()
        self.results_path.write_text("")
        with tempfile.TemporaryDirectory() as folder:
            self._folder = pathlib.Path(folder)
            try:
                self._watch(GpuLock(self._folder))
            finally:
                for worker in self._running:
                    worker.process.terminate()
                for worker in self._running:
                    worker.end()
                self._collect()
                for worker in self._running:
                    self._close(worker, results.CUT_OFF)

    def _watch(self, lock: GpuLock) -> None:
        before = time.monotonic()
        while self._waiting or self._running:
            while self._waiting and self._has_room_for(self._waiting[0]):
                self._running.append(self._start(self._waiting.popleft()))
            time.sleep(0.05)
            holder, now = lock.holder(), time.monotonic()
            ends = [(w, self._ending(w, holder, now - before)) for w in self._running]
            before = now
            self._collect()
            for worker, ending in ends:
                if ending:
                    self._running.remove(worker)
                    self._close(worker, ending)
        self._collect()

    def _has_room_for(self, job: Job) -> bool:
        if job.runs_alone or any(worker.job.runs_alone for worker in self._running):
            return not self._running
        return len(self._running) < self.processes

    def _start(self, job: Job) -> _Worker:
        folder = pathlib.Path(tempfile.mkdtemp(dir=self._folder))
        paths = {"results": self.results_path, "locks": self._folder, "suspect": folder / "suspect"}
        order = {**self.settings, **dataclasses.asdict(job), **paths}
        (folder / "job.json").write_text(json.dumps(order, default=str))
        (folder / "suspect").touch()
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*self.command, folder / "job.json"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | _ENVIRONMENT,
                process_group=0,  # So that its compilers can be ended with it.
            )
        return _Worker(job, process, folder)

    def _ending(self, worker: _Worker, holder: int | None, elapsed: float) -> str | None:
        """How the worker ended, or None while it runs."""
        if (status := worker.process.poll()) is not None:
            return f"the process ended with status {status}"
        if holder in (None, worker.process.pid) and not (worker.folder / WAITING).exists():
            worker.seconds += elapsed
            worker.seconds_timed += elapsed if holder else 0
        if max(worker.seconds, worker.seconds_timed / _SHARE_WHILE_TIMED) < self.time_limit:
            return None
        worker.end()
        return "the process passed its time limit"

    def _collect(self) -> None:
        # Read at once: going line by line, the rest of a line that is being written passes for one.
        lines = self.results_path.read_text().split("\n")[self._lines_read : -1]
        self._lines_read += len(lines)
        for record in map(json.loads, lines):
            self.announce(record)
            if "failure" not in record:
                self._recorded.add(record["name"])
            for worker in self._running:
                if record["name"] in worker.job.races and "failure" not in record:
                    worker.finished[record["name"]] = record
                    worker.seconds = worker.seconds_timed = 0

    def _close(self, worker: _Worker, ending: str) -> None:
        """Records what the row lost, and queues one more try if that is likely to do better."""
        job = worker.job
        lost = {name: fields for name, fields in job.races.items() if name not in worker.finished}
        log = (worker.folder / "log").read_text(errors="replace")[-20000:]
        suspect = (worker.folder / "suspect").read_text()
        failure = ending + (f" in {suspect}" if suspect else "")
        for name, fields in lost.items():
            if name not in self._recorded:  # A second try must not spoil the first's result.
                results.append(self.results_path, {**fields, "failure": failure, "log": log})
        again = {
            name: job.races[name]
            for name, record in worker.finished.items()
            if _OUT_OF_MEMORY.search(str(record["absent"]))
        }
        is_short_of_memory = bool(_OUT_OF_MEMORY.search(log))
        if suspect or is_short_of_memory:
            again |= lost
        if again and not job.is_retry:
            withdrawn = {suspect: failure} if suspect and not is_short_of_memory else {}
            self._waiting.append(Job(again, job.runs_alone, withdrawn, is_retry=True))
