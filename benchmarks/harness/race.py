"""A race: several ways to compute one thing, checked against each other and then timed."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import measure
from benchmarks.harness.results import Record, reason_of
from benchmarks.harness.runners import JaxRunner, Program, Runner


@dataclasses.dataclass(frozen=True)
class Conditions:
    rounds: int
    profile: bool = False
    exclusive_gpu: Callable[[], Any] = contextlib.nullcontext
    # Told whose code is about to run, so that a crash or a hang is laid to that peer alone.
    name_suspect: Callable[[str], Any] = lambda peer: None


@dataclasses.dataclass
class Race:
    name: str
    make_inputs: Callable[[], Any]
    entrants: Mapping[str, Callable[[Any], Any]]  # The rest must agree with the first.
    flops: Callable[[], float] | None = None  # Deferred, since a mask is slow to count.
    bytes_read: float | None = None
    # Calls in one program. Alone, a short call would measure Python's dispatch.
    copies: int = 1
    sample_seconds: float = measure.SAMPLE_SECONDS
    tolerance: float | None = 0.03  # Of the relative error's norm. None compares nothing.
    compared: Callable[[Any, Any], Any] = lambda inputs, results: results
    lowering_context: Callable[[str], Any] = contextlib.nullcontext  # Gets the entrant's name.
    outside_jax: Mapping[str, Callable[[], Runner]] = dataclasses.field(default_factory=dict)
    absent: dict[str, str] = dataclasses.field(default_factory=dict)  # With the reasons.
    modules: tuple[str, ...] = ()  # What the entrants will import.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # For the report.
    runs_alone: bool = False

    def start_compiling(self, pool: concurrent.futures.Executor, conditions: Conditions) -> None:
        self._runners: dict[str, Runner] = {}
        self._failures: dict[str, str] = {}
        shapes = jax.eval_shape(self.make_inputs)
        for name in [n for n in (*self.entrants, *self.outside_jax) if n not in self.absent]:
            with self._attempt(name, conditions), self.lowering_context(name):
                if name in self.outside_jax:
                    self._runners[name] = self.outside_jax[name]()
                else:
                    self._runners[name] = JaxRunner(self.entrants[name], shapes, self.copies, pool)

    def finish_compiling(self, conditions: Conditions) -> None:
        # Those outside JAX first: they compile in this thread, while the pool compiles the rest.
        for name in reversed(list(self._runners)):
            with self._attempt(name, conditions):
                self._runners[name].compile(functools.partial(_inputs, self.make_inputs))

    def run(self, conditions: Conditions) -> Record:
        programs, records = self._check(conditions)
        calls = {name: program.call for name, program in programs.items()}
        flops = self.flops() if self.flops else None
        tiny = measure.tiny_call()
        with conditions.exclusive_gpu():
            measure.await_idle_gpu(tiny)
            samples = measure.interleaved_seconds(calls, conditions.rounds, self.sample_seconds)
            kernels = {n: measure.kernel_seconds(c) for n, c in calls.items() if conditions.profile}
        for name, record in records.items():
            ms = 1e3 / programs[name].copies
            record["samples_ms"] = [round(sample * ms, 5) for sample in samples[name]]
            record["ms"] = statistics.median(samples[name]) * ms
            if self.bytes_read:
                record["tb_per_s"] = self.bytes_read / record["ms"] / 1e9
            elif flops:
                record["tflop_per_s"] = flops / record["ms"] / 1e9
            if name in kernels:
                record["kernel_ms"] = {kernel: t * ms for kernel, t in kernels[name].items()}
        self._runners.clear()
        return {"entrants": records, "absent": self.absent, "tracebacks": self._failures}

    def _check(self, conditions: Conditions) -> tuple[dict[str, Program], dict[str, Record]]:
        inputs, expected = _inputs(self.make_inputs), None
        compare = jax.jit(self._error)
        programs, records = {}, {}
        for name, runner in list(self._runners.items()):
            with self._attempt(name, conditions):
                program, results = runner.load(inputs)
                record: Record = {"peak_mib": program.peak_bytes / 2**20, "agrees": True}
                if expected is None:
                    expected = results
                elif self.tolerance is not None:
                    record["error"] = float(compare(inputs, results, expected))
                    record["agrees"] = record["error"] <= self.tolerance
                del results
                if program.note:
                    record["note"] = program.note
                programs[name], records[name] = program, record
        return programs, records

    @contextlib.contextmanager
    def _attempt(self, name: str, conditions: Conditions) -> Iterator[None]:
        """Withdraws any entrant but the first if it fails."""
        if name == next(iter(self.entrants)):
            yield
            return
        conditions.name_suspect(name)
        try:
            yield
        except Exception as error:
            self.absent[name], self._failures[name] = reason_of(error), traceback.format_exc()
            self._runners.pop(name, None)
            # A fault on the GPU breaks the whole process, which must end with this suspect.
            float(jnp.ones(()) + 1)
        conditions.name_suspect("")

    def _error(self, inputs: Any, results: Any, expected: Any) -> jax.Array:
        def relative(x: jax.Array, y: jax.Array) -> jax.Array:
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            return jnp.sqrt(jnp.square(x - y).sum() / jnp.square(y).sum())

        if isinstance(results, dict) and "table" not in results:  # FlashAttention-4 gives none.
            expected = {name: x for name, x in expected.items() if name != "table"}
        results = jax.tree.map(lambda x, y: x.reshape(y.shape), results, expected)
        pair = (self.compared(inputs, x) for x in (results, expected))
        errors = jnp.stack(jax.tree.leaves(jax.tree.map(relative, *pair)))
        return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


@functools.lru_cache(maxsize=1)  # Both directions of a row share their inputs.
def _inputs(make_inputs: Callable[[], Any]) -> Any:
    return jax.block_until_ready(jax.jit(make_inputs)())
