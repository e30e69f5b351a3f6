"""Every race that the benchmark knows. Listing them touches no GPU."""

import importlib
from collections.abc import Collection

from benchmarks.harness import races
from benchmarks.harness.race import Race
from benchmarks.suites.decoder import DecoderRace
from benchmarks.suites.derivatives import derivative_races
from benchmarks.suites.first_call import FirstCallRace
from benchmarks.sweeps.cliffs import cliff_races
from benchmarks.sweeps.few_queries import few_query_races
from benchmarks.sweeps.forward_engines import forward_engine_races
from benchmarks.sweeps.list_lengths import list_length_races
from benchmarks.sweeps.mask_costs import mask_cost_races
from benchmarks.sweeps.portable import portable_races


def all_races(rows_module: str, peers: Collection[str], seed: int = 0) -> list[Race]:
    return [
        *races.yardsticks(),
        *races.row_races(importlib.import_module(rows_module).GROUPS, peers),
        *races.serving_extras(),
        *races.small_calls(),
        *races.length_sweep(),
        *forward_engine_races(),
        *few_query_races(),
        *mask_cost_races(),
        *list_length_races(),
        *portable_races(),
        *derivative_races(),
        *cliff_races(seed),
        FirstCallRace(),
        DecoderRace(),
    ]
