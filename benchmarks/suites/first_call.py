"""The first call of a training step. Its plans are built then, after XLA has compiled."""

import concurrent.futures
import functools

import jax

from benchmarks.harness import measure
from benchmarks.harness.race import Conditions, Race
from benchmarks.harness.races import race_of
from benchmarks.harness.results import OURS, Record
from benchmarks.harness.workloads import Workload
from benchmarks.peers.contenders import ours


class FirstCallRace(Race):
    def __init__(self) -> None:
        w = Workload("first call", 3, 1536, (6, 2), (96, 96), causal=True)
        race = race_of(w, {OURS: ours}, training=True)
        super().__init__(race.name, race.make_inputs, race.entrants, runs_alone=True)

    def start_compiling(self, pool: concurrent.futures.Executor, conditions: Conditions) -> None:
        """Nothing is compiled ahead, since that is what is timed."""

    def finish_compiling(self, conditions: Conditions) -> None:
        pass

    def run(self, conditions: Conditions) -> Record:
        inputs = jax.block_until_ready(self.make_inputs())
        step = jax.jit(self.entrants[OURS])
        stages: dict[str, measure.Call] = {
            "trace and compile": lambda: step.lower(inputs).compile(),
            "first call": functools.partial(step, inputs),
            "second call": functools.partial(step, inputs),
        }
        records = {n: {"ms": 1e3 * measure.seconds(c), "agrees": True} for n, c in stages.items()}
        return {"entrants": records, "absent": {}}
