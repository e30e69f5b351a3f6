"""With FP8, the many small weights of a row still count beside a large one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal
from tests.support.routes import BLOCKWISE, CUDNN, OWN, on


def exactly(query, key, value):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*(np.float32(x) for x in (query, key, value)))


@pytest.mark.parametrize("lead", [18, 40])
@pytest.mark.parametrize("cache", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("shares_pool", [False, True])
@on(BLOCKWISE, OWN)
def test_a_sink_flushes_no_weight_of_an_fp8_cache(lead, cache, shares_pool, route):
    query, pool = normal((1, 1, 8, 128), (1, 4096, 1, 128))
    query[..., -1], pool[..., -1], pool[:, 0] = 16, 0, 0
    pool[:, 0, :, -1] = lead * 128**0.5 / 16
    key = pool.astype(cache)
    value = key[..., :64]
    values = {"value_head_size": 64} if shares_pool else {}
    out = jax_fattn.paged_attention(
        query,
        key,
        None if shares_pool else value,
        np.int32([[0]]),
        np.int32([4096]),
        implementation=route.implementation,
        **values,
    )
    assert_close(out, exactly(query, key, key)[..., :64])
    route.assert_ran("forward")


@pytest.mark.parametrize("has_heavy_key", [False, True])
@on(BLOCKWISE, CUDNN, OWN)
def test_fp8_throughout_keeps_its_small_weights(has_heavy_key, route):
    query, key, value = normal((1, 128, 2, 128), *[(1, 8192, 2, 128)] * 2)
    if has_heavy_key:
        query[..., 0], key[..., 0], key[:, 0] = 8, 0, 0
        key[:, 0, :, 0] = 13
    arrays = [x.astype(jnp.float8_e4m3fn) for x in (query, key, np.float32(value) + 1)]
    implementation = None if route.is_hopper else route.implementation
    out = jax_fattn.attention(*arrays, implementation=implementation)
    assert abs(np.float32(out).mean() / exactly(*arrays).mean() - 1) < 0.01
    route.assert_ran("forward")
