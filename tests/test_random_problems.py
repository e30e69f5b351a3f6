"""Random problems against the reference. `--problems` sets how many each shard draws."""

import pytest

from tests.random_cases import random_case, within_reach_of_hopper
from tests.routes import CUDNN, HOPPER, primitive_routes

SHARDS = 16


@pytest.mark.parametrize("shard", range(SHARDS))
@primitive_routes
@pytest.mark.slow
def test_random_problems(route, shard, pytestconfig):
    count = pytestconfig.getoption("problems") or {CUDNN: 20, HOPPER: 8}.get(route, 1)
    for seed in range(shard, count * SHARDS, SHARDS):
        case = random_case(seed)
        print(case)
        (within_reach_of_hopper(case) if route.is_hopper else case).check(route)
