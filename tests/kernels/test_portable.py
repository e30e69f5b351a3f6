"""What only the portable engine has. On a GPU that is no Hopper, all other tests run it too."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn import _native
from jax_fattn._engines.portable import tilings
from jax_fattn._ffi import hardware
from tests.kernels.test_hopper_backward import LAYOUTS
from tests.kernels.variants import config_of
from tests.support.helpers import abstract, assert_close, normal, with_gradients
from tests.support.problems import Case
from tests.support.routes import PORTABLE, PORTABLE_STAND_IN, on, tuned

_ONE_PASS = {"portable_forward", "portable_backward"}
_TWO_PASSES = {"portable_forward", "portable_dquery", "portable_dkeys"}


@pytest.mark.parametrize(
    ("changes", "kernels"),
    [
        ({}, _ONE_PASS),
        (
            {"lengths": (4000, 140), "heads": (4, 1), "dtype": jnp.float16},
            _ONE_PASS,
        ),  # It is split.
        ({"bias": (2, 200, 333), "sinks": True}, _ONE_PASS | {"portable_dbias"}),
        ({"reproducible": True}, _TWO_PASSES),
        ({"dtype": jnp.float32}, _TWO_PASSES),
        ({"alibi": (2,), "trains_alibi": True}, _TWO_PASSES),
    ],
    ids=lambda x: " ".join(sorted(x)),
)
@on(PORTABLE_STAND_IN, PORTABLE)
def test_the_passes_of_a_backward(changes, kernels, route):
    dataclasses.replace(Case("passes", (1,), (200, 333), (2, 2)), **changes).check(route)
    assert set(route.kernels()) == kernels


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("sizes", [(136, 160), (256, 40), (256, 256)], ids=str)
@pytest.mark.parametrize("precision", ["default", "highest"])
@on(PORTABLE)
def test_float32_with_large_heads(precision, sizes, layout, route):
    bias = None if layout.ids is not None else (1, 1, *layout.lengths)
    with jax.default_matmul_precision(precision):
        dataclasses.replace(layout, sizes=sizes, dtype=jnp.float32, bias=bias).check(route)


@pytest.mark.parametrize("gpu", ["A100", "L4"])
@pytest.mark.parametrize("size", [64, 128, 256])
@on(PORTABLE)
def test_the_code_and_tilings_of_another_gpu(size, gpu, route):
    if hardware.named_gpu(gpu).shared_bytes > hardware.local_gpu().shared_bytes:
        pytest.skip("this GPU has too little shared memory")
    with tuned(imitates=gpu):
        dataclasses.replace(LAYOUTS[2], sizes=(size, size)).check(route)
        assert "PTX 80" in jax.jit(route.attention).lower(**abstract(size=size)).as_text()


@pytest.mark.parametrize("stored", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@on(PORTABLE)
def test_every_byte_of_an_fp8_cache_is_widened_exactly(dtype, stored, route):
    """A lone key has a weight of one, so each output is its value. An infinity may become NaN."""
    value = np.arange(256, dtype=np.uint8).reshape(2, 1, 1, 128).view(stored)
    out = route.attention(np.zeros(value.shape, dtype), np.zeros_like(value), value)
    out, expected = np.float32(out), np.float32(value)
    expected[np.isinf(expected) & np.isnan(out)] = np.nan
    np.testing.assert_array_equal(out, expected)
    assert set(route.kernels()) == {"portable_decode"}


@pytest.mark.parametrize("size", [64, 136])
@on(PORTABLE)
def test_float16_gives_dquery_wherever_that_fits(size, route):
    """Under a loss scale in some rows, large values make their dS overflow."""
    arrays = normal(*[(1, 300, 2, size)] * 4, dtype=np.float32)
    arrays[0] *= 256
    arrays[1] /= 256
    arrays[2] *= 64
    arrays[3][:, ::7] *= 4096
    *arrays, dout = (x.astype(np.float16) for x in arrays)

    def dquery(attend, dtype):
        return jax.vjp(attend, *(x.astype(dtype) for x in arrays))[1](dout.astype(dtype))[0]

    with jax.default_matmul_precision("highest"):
        exact = np.float64(dquery(jax.nn.dot_product_attention, np.float32))
    error = np.linalg.norm(np.float64(dquery(route.attention, np.float16)) - exact, axis=-1)
    assert np.all(error < 4e-3 * np.linalg.norm(exact, axis=-1))
    assert set(route.kernels()) == _ONE_PASS


@on(PORTABLE_STAND_IN)
def test_a_backward_takes_linear_memory(route):
    arrays = abstract(rows=2, tokens=2**16)
    step = jax.jit(with_gradients(functools.partial(route.attention, is_causal=True)))
    memory = step.lower(*arrays.values()).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@on(PORTABLE_STAND_IN)
def test_the_sum_of_dquery_is_sharded_with_its_heads(kind, route):
    arrays = normal((2, 150, 8, 16), *[(2, 150, 4, 16)] * 2)
    sharding = jax.NamedSharding(
        jax.make_mesh((2, 4), ("x", "y"), (kind,) * 2), jax.P("x", None, "y")
    )
    step = jax.jit(with_gradients(route.attention))
    with jax.set_mesh(sharding.mesh):
        placed = jax.device_put(arrays, sharding)
        results = jax.block_until_ready(step(*placed))
        text = step.lower(*placed).compile().as_text()
    assert "all-gather" not in text and all("batch=1 heads=2/1" in x for x in route.plans())
    assert set(route.kernels()) == _ONE_PASS
    assert_close(results, with_gradients(jax_fattn.attention)(*arrays))


@pytest.mark.parametrize("gpu", ["A100", "L4", "B200"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float32 exact"])
def test_every_size_and_option_fits_shared_memory(dtype, gpu):
    room, (dtype, *flags) = hardware.named_gpu(gpu).shared_bytes, dtype.split()
    sizes = itertools.product((8, 72, 128, 200, 256), repeat=2)
    passes = ["forward", "dquery", "dkeys", "dbias", *["backward"] * (dtype != "float32")]
    for (size, value_size), score, name in itertools.product(sizes, ("plain", "all"), passes):
        config = config_of(" ".join([f"{dtype} {size}/{value_size} {score} mask bits", *flags]))
        tiling = tilings.tiling_for(config := config.replace(pass_=name), 4096, 4096, room)
        taken = _native.portable_shared_bytes(config.replace(tiling=tiling).source())
        assert tiling.blocks * (taken + 1024) <= room + 1024
