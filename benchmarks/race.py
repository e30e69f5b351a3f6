"""A race: several ways to compute one thing, checked against each other and then timed."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import measure


@dataclasses.dataclass
class Race:
    name: str
    make_inputs: Callable[[], Any]
    entrants: Mapping[
        str, Callable[[Any], Any]
    ]  # The first is the one that the rest must agree with.
    flops: float | None = None
    bytes_read: float | None = None
    # Calls in one program. Alone, a call under 0.2 ms would measure Python's dispatch.
    copies: int = 1
    tolerance: float | None = 0.03  # Of the relative error's norm. None compares nothing.
    compared: Callable[[Any, Any], Any] = lambda inputs, results: results
    lowering_context: Callable[[str], Any] = contextlib.nullcontext  # Gets the entrant's name.

    def start_compiling(self, pool: concurrent.futures.Executor) -> None:
        shapes = [jax.eval_shape(self.make_inputs)] * self.copies
        self._make_inputs = pool.submit(jax.jit(self.make_inputs).lower().compile)
        results = jax.eval_shape(next(iter(self.entrants.values())), shapes[0])
        self._compare = pool.submit(jax.jit(self._error).lower(shapes[0], results, results).compile)
        self._programs: dict[str, concurrent.futures.Future[Any]] = {}
        self._absent: dict[str, str] = {}
        for name, entrant in self.entrants.items():
            several = functools.partial(_on_each, jax.jit(entrant))
            try:
                with self.lowering_context(name):
                    lowered = jax.jit(several).lower(shapes)
                self._programs[name] = pool.submit(lowered.compile)
            except Exception as error:
                self._withdraw(name, error)

    def _withdraw(self, name: str, error: Exception) -> None:
        if name == next(iter(self.entrants)):
            raise error
        self._absent[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]

    def run(self, rounds: int, profile: bool) -> dict[str, Any]:
        inputs = self._make_inputs.result()()
        records: dict[str, dict[str, Any]] = {}
        calls, expected = {}, None
        for name, program in self._programs.items():
            try:
                call = functools.partial(program.result(), [inputs] * self.copies)
                results = jax.block_until_ready(call()[0])
            except Exception as failure:
                self._withdraw(name, failure)
                continue
            expected = results if expected is None else expected
            results = jax.tree.map(lambda x, y: x.astype(y.dtype), results, expected)
            error = float(self._compare.result()(inputs, results, expected))
            del results
            peak = measure.peak_bytes(program.result(), call) / self.copies
            calls[name], records[name] = call, {"error": error, "peak_mib": peak / 2**20}
            records[name]["agrees"] = self.tolerance is None or error <= self.tolerance

        for name, seconds in measure.interleaved_seconds(calls, rounds).items():
            record, seconds = records[name], seconds / self.copies
            record["ms"] = seconds * 1e3
            if self.bytes_read:
                record["tb_per_s"] = self.bytes_read / seconds / 1e12
            elif self.flops:
                record["tflop_per_s"] = self.flops / seconds / 1e12
            if profile:
                kernels = measure.kernel_seconds(calls[name])
                record["kernel_ms"] = {k: 1e3 * t / self.copies for k, t in kernels.items()}
        return {"entrants": records, "absent": self._absent}

    def _error(self, inputs: Any, results: Any, expected: Any) -> jax.Array:
        def relative(x: jax.Array, y: jax.Array) -> jax.Array:
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            return jnp.sqrt(jnp.square(x - y).sum() / jnp.square(y).sum())

        pair = (self.compared(inputs, x) for x in (results, expected))
        return jnp.stack(jax.tree.leaves(jax.tree.map(relative, *pair))).max()


def _on_each(function: Callable[[Any], Any], inputs: list[Any]) -> list[Any]:
    return [function(x) for x in inputs]
