"""`reproducible=True` on our own backward, whose blocks then wait for each other."""

import concurrent.futures
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.helpers import assert_close, normal, run_python, with_gradients
from tests.support.routes import OWN, on

_DRAW, _TOKEN = np.random.default_rng(0), np.arange(2100)
HIDING = {
    "nothing": {},
    "causal": {"is_causal": True},
    "a window": {"local_window_size": (333, 70)},
    "a traced window": {"local_window_size": (np.array([900, 200, 9]).reshape(3, 1, 1, 1), 0)},
    "bottom right": {
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "key_value_seq_lengths": [2100, 1111, 0],
    },
    "packed": {"is_causal": True, "segment_ids": _TOKEN // [[2100], [650], [90]]},
    "ids that return": {"segment_ids": _TOKEN // 99 % [[2], [7], [99]]},
    "ranges": {"key_ranges": [(_TOKEN, 2100), (0, 9)], "query_seq_lengths": [2100, 9, 1500]},
    "blocks by head": {"block_mask": _DRAW.random((3, 8, 17, 17)) < 0.4},
}


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("hiding", HIDING)
@on(OWN)
def test_the_same_inputs_give_the_same_bits(hiding, sizes, route):
    shapes = (3, 2100, 8, sizes[0]), *((3, 2100, 4, size) for size in sizes)
    arrays = jax.device_put(normal(*shapes))

    def attend(*arrays, reproducible):
        options = HIDING[hiding]
        options = jax.tree.map(jnp.abs, options) if "traced" in hiding else options
        return route.attention(*arrays, **options, reproducible=reproducible)

    ordered, usual = (
        jax.jit(with_gradients(functools.partial(attend, reproducible=x))) for x in (True, False)
    )
    first = ordered(*arrays)
    for _ in range(10):
        assert all(map(jnp.array_equal, first, ordered(*arrays)))
    assert_close(first, usual(*arrays))
    route.assert_ran("forward", "backward")


@pytest.mark.slow
@on(OWN)
def test_it_ends_while_another_kernel_holds_most_multiprocessors(route):
    assert run_python("-m", "tests.programs.crowded_gpu").split() == ["same"] * 4


@pytest.mark.slow
@on(OWN)
def test_steps_repeat_their_bits_on_a_busy_gpu(route):
    """No copy may fill a slot of shared memory before all the loads from it have ended."""
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(run_python, "-m", "tests.programs.repeated_steps", 3) for _ in range(3)]
    for run in runs:
        counts = json.loads(run.result())
        assert all(x["steps"] and not x["differing"] for x in counts.values()), counts
