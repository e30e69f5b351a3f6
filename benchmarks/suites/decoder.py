"""The whole training step of the example decoder, with each kind of attention."""

import concurrent.futures
import itertools
import statistics
import time
from typing import Any

import jax
import numpy as np

from benchmarks.harness import measure
from benchmarks.harness.race import Conditions, Race

_STEPS = 50


class DecoderRace(Race):
    """One entrant after the other, since each trains a state of its own."""

    def __init__(self) -> None:
        super().__init__("decoder/training", dict, {}, runs_alone=True)

    def start_compiling(self, pool: concurrent.futures.Executor, conditions: Conditions) -> None:
        from examples import decoder  # Not in every row's process: flax is slow to import.

        size = decoder.FULL
        self._batches = list(itertools.islice(decoder.packed_batches(size, rows=1), _STEPS))
        self._initial_state = lambda: decoder.initial_state(size)
        shapes = jax.eval_shape(self._initial_state), self._batches[0]
        self._steps = {
            name: pool.submit(
                decoder.train_step.lower(decoder.Decoder(size, name), *shapes).compile
            )
            for name in decoder.ATTENTIONS
        }

    def finish_compiling(self, conditions: Conditions) -> None:
        concurrent.futures.wait(self._steps.values())

    def run(self, conditions: Conditions) -> dict[str, Any]:
        records = {name: self._train(step.result()) for name, step in self._steps.items()}
        for record in records.values():
            ratios = np.divide(record["losses"], records["flax"]["losses"])
            record["error"] = float(np.abs(ratios - 1).max())
            record["agrees"] = record["error"] < 0.03
        return {"entrants": records, "absent": {}}

    def _train(self, step: Any) -> dict[str, Any]:
        batches = jax.device_put(self._batches)
        state = self._initial_state()
        losses: list[float] = []
        seconds = []

        def advance() -> None:
            nonlocal state
            start = time.perf_counter()
            state, loss = jax.block_until_ready(step(state, batches[len(losses)]))
            seconds.append(time.perf_counter() - start)
            losses.append(float(loss))

        while len(losses) < _STEPS - 1:
            advance()
        peak = measure.peak_bytes(step, advance) + sum(x.nbytes for x in jax.tree.leaves(state))
        return {"ms": 1e3 * statistics.median(seconds), "peak_mib": peak / 2**20, "losses": losses}
