"""Runs a PyTorch peer on JAX's arrays, as a CUDA graph so that Python's dispatch is not timed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks.harness.results import reason_of
from benchmarks.harness.runners import Program
from benchmarks.harness.workloads import TRAINED, Inputs, Workload


class _Queued:
    """Lets `jax.block_until_ready` wait for what PyTorch's current stream has been given so far."""

    def __init__(self) -> None:
        self._event = (
            torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None
        )

    def block_until_ready(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class TorchRunner:
    def __init__(self, function: str, w: Workload, training: bool, copies: int) -> None:
        module, _, name = function.rpartition(".")
        calls = importlib.import_module(f"benchmarks.peers.{module or 'torch_calls'}")
        self._prepare = functools.partial(getattr(calls, name), w)
        self._is_training, self._copies = training, copies

    def compile(self, get_inputs: Callable[[], Inputs]) -> None:
        inputs = jax.block_until_ready(get_inputs())
        self._inputs = {name: torch.from_dlpack(x) for name, x in inputs.items() if name != "rng"}
        if "bias" in inputs:  # Here, since FlexAttention gives no gradient through a captured view.
            self._inputs["bias"] = self._inputs["bias"].squeeze(0)
        self._attend = self._prepare(self._inputs)
        _synchronize()
        # A graph is captured from a stream other than the default, which must be warm too.
        self._stream = torch.cuda.Stream() if self._inputs["query"].is_cuda else None
        with torch.cuda.stream(self._stream):
            self._step()
        _synchronize()
        torch.cuda.empty_cache()

    def load(self, inputs: Inputs) -> tuple[Program, Any]:
        if self._stream is None:
            return Program(self._queue_step, 1, 0), _as_jax(self._step())
        torch.cuda.empty_cache()  # Of the graphs of earlier races.
        torch.cuda.reset_peak_memory_stats()
        before, note = torch.cuda.memory_allocated(), None
        try:
            (call, results), copies = self._capture(), self._copies
        except Exception as error:
            note = f"timed with Python's dispatch, as it made no graph: {reason_of(error)}"
            call, results, copies = self._queue_step, self._step(), 1
        peak = torch.cuda.max_memory_allocated() - before
        return Program(call, copies, peak / copies, note), _as_jax(results)

    def _step(self) -> Any:
        # New leaves each time, since autograd ties a leaf to the stream of its first use.
        trained = {
            name: self._inputs[name].detach().requires_grad_(self._is_training)
            for name in TRAINED
            if name in self._inputs
        }
        with torch.set_grad_enabled(self._is_training):
            out = self._attend(trained)
        if not self._is_training:
            return out if isinstance(out, dict) else {"out": out}
        # FlashAttention-4 gives a table no gradient.
        gradients = torch.autograd.grad(
            out, list(trained.values()), self._inputs["dout"], allow_unused=True
        )
        return {
            "out": out.detach(),
            **{name: x for name, x in zip(trained, gradients, strict=True) if x is not None},
        }

    def _queue_step(self) -> _Queued:
        self._step()
        return _Queued()

    def _capture(self) -> tuple[Callable[[], _Queued], Any]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Relaxed, because JAX's threads go on calling CUDA meanwhile.
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                # All are kept until the end, so each has results of its own, as in XLA.
                *_, results = [self._step() for _ in range(self._copies)]
            finally:
                graph.capture_end()

        def replay() -> _Queued:
            graph.replay()
            return _Queued()

        # A kernel that went to another stream ran once, is not in the graph, and would seem free.
        torch.cuda.synchronize()
        for result in results.values():
            result.fill_(torch.nan)
        replay()
        torch.cuda.synchronize()
        if any(result[(0,) * result.ndim].isnan() for result in results.values()):
            raise RuntimeError("a replay left a result unwritten")
        return replay, results


def _as_jax(results: dict[str, torch.Tensor]) -> Any:
    # Flat, so that JAX need not accept PyTorch's strides.
    flat = {name: result.contiguous().view(-1) for name, result in results.items()}
    _synchronize()
    return {name: jnp.from_dlpack(result) for name, result in flat.items()}
