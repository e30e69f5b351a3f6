"""What XLA's real GPU compiler makes of our calls. It needs its packages, but no GPU."""

import functools
import importlib.util
import json
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn._ffi import hardware
from tests.programs.eight_gpus import large_copies
from tests.support.helpers import run_python
from tests.support.routes import own_engine

needs_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"),
    reason="needs JAX's CUDA plugin: scripts/setup gpu-compiler",
)
GATHERS = ["all-gather", "reduce-scatter"]
# The collectives, and the MiB that docs/internals/context-parallel.md allows.
LONG_CONTEXT = {
    "ring": (["collective-permute"], 1200),
    "ring, packed": (["all-gather", "all-to-all", "collective-permute"], 1200),
    "all_gather": ([*GATHERS, "collective-permute"], 1050),
    "all_gather, packed": ([*GATHERS, "all-to-all"], 1050),
    "all_to_all": (["all-to-all"], 650),
    "all_to_all, packed": (["all-gather", "all-to-all"], 650),
    "attention": ([*GATHERS, "collective-permute"], 1050),
    "attention, packed": ([*GATHERS, "all-to-all"], 1050),
}


@needs_plugin
@pytest.mark.slow
def test_long_context_on_eight_h100s():
    found = json.loads(run_python("-m", "tests.programs.long_context", JAX_PLATFORMS="cpu"))
    for name, (collectives, mib) in LONG_CONTEXT.items():
        program = found[name]
        assert program["collectives"] == collectives and program["MiB"] <= mib, name
        if name.startswith("ring"):
            assert (program["hidden"], program["exposed"]) == (2, 0), name
        else:
            assert program["kernels"] == 2, name


@needs_plugin
@pytest.mark.slow
def test_a_layer_on_eight_h100s_has_no_gather_and_no_copy():
    printed = run_python("-m", "tests.programs.eight_gpus", JAX_PLATFORMS="cpu")
    for name, found in json.loads(printed).items():
        assert found["calls"] >= 2, name
        assert (found["all-gather"], found["all-to-all"], found["copies"]) == (0, 0, []), name


@needs_plugin
@pytest.mark.slow
def test_a_long_mask_on_an_a100_takes_little_more_than_its_bits():
    printed = run_python("-m", "tests.programs.long_mask", JAX_PLATFORMS="cpu")
    assert int(printed) < 1.5 * 262144**2 / 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"local_window_size": (100, 0), "key_value_seq_lengths": [1000, 9]},
        {"segment_ids": jnp.zeros((2, 1024), int)},
    ],
)
@pytest.mark.slow
def test_query_key_and_value_are_not_copied(options):
    query, key, value, dout = (
        jax.ShapeDtypeStruct((2, 1024, *shape), jnp.bfloat16)
        for shape in ((8, 192), (2, 192), (2, 128), (8, 128))
    )

    def train(query, key, value, dout):
        out, pullback = jax.vjp(
            functools.partial(jax_fattn.attention, **options), query, key, value
        )
        return out, pullback(dout)

    text = jax.jit(train).lower(query, key, value, dout).compile().as_text()
    assert len(re.findall(rf'target="jax_fattn_\w*{own_engine()}', text)) == 2
    assert large_copies(text, value.size) == []


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.slow
def test_our_own_backward_takes_half_a_float32_query_and_any_ids(group):
    if hardware.local_gpu().arch != 90:
        pytest.skip("needs a Hopper GPU")
    # XLA's own pool may give an array a block of nearly twice its size, and counts all of that.
    exact = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    found = json.loads(run_python("-m", "tests.programs.backward_memory", group, **exact))
    assert found["conditional"] == 0 and found["launches"] > 0
    assert 1 < found["workspace in queries"] < 1.5
