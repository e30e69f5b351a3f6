"""How an entrant is compiled and launched. Each becomes a program that one dispatch starts."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax

from benchmarks.harness import measure


@dataclasses.dataclass
class Program:
    call: measure.Call  # Queues the work. `jax.block_until_ready` of its result waits for it.
    copies: int  # How many times a call does the work.
    peak_bytes: float
    note: str | None = None


class Runner(Protocol):
    def compile(self, get_inputs: Callable[[], Any]) -> None:
        """Does the slow work on the CPU, and keeps little of the GPU's memory."""

    def load(self, inputs: Any) -> tuple[Program, Any]:
        """Returns a warm program, and its results as JAX's arrays of any shape."""


class JaxRunner:
    def __init__(
        self,
        function: Callable[[Any], Any],
        shapes: Any,
        copies: int,
        pool: concurrent.futures.Executor,
    ) -> None:
        several = functools.partial(_on_each, jax.jit(function))
        self._compiled = pool.submit(jax.jit(several).lower([shapes] * copies).compile)
        self._copies = copies

    def compile(self, get_inputs: Callable[[], Any]) -> None:
        self._compiled.result()

    def load(self, inputs: Any) -> tuple[Program, Any]:
        compiled = self._compiled.result()
        call = functools.partial(compiled, [inputs] * self._copies)
        results = jax.block_until_ready(call()[0])
        peak = measure.peak_bytes(compiled, call) / self._copies
        return Program(call, self._copies, peak), results


def _on_each(function: Callable[[Any], Any], inputs: list[Any]) -> list[Any]:
    return [function(x) for x in inputs]
