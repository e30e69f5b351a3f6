"""Every race that the benchmark knows. Listing them touches no GPU."""

import importlib
from collections.abc import Collection

from benchmarks import races
from benchmarks.decoder import DecoderRace
from benchmarks.few_queries import few_query_races
from benchmarks.first_call import FirstCallRace
from benchmarks.forward_engines import forward_engine_races
from benchmarks.mask_costs import mask_cost_races
from benchmarks.race import Race


def all_races(rows_module: str, peers: Collection[str]) -> list[Race]:
    return [
        *races.ceilings(),
        *races.row_races(importlib.import_module(rows_module).GROUPS, peers),
        *races.serving_extras(),
        *races.small_calls(),
        *races.length_sweep(),
        *forward_engine_races(),
        *few_query_races(),
        *mask_cost_races(),
        FirstCallRace(),
        DecoderRace(),
    ]
