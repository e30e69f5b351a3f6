"""Calls so small that XLA runs them unfused, and batches of small caches."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.hard_inputs import hardened, offsets
from tests.support.helpers import abstract, normal
from tests.support.problems import Case, drawn
from tests.support.routes import BLOCKWISE, Route, on, own_routes, tuned

DEFAULT = Route("default", None, needs_gpu=True)  # It asserts that no fused kernel ran.
_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
_KEY_MASK = {"mask": np.arange(200) % 3 > 0}


@pytest.mark.parametrize("seed", range(16))
@on(BLOCKWISE, DEFAULT)
def test_unfused_attention_with_any_options(seed, route):
    scope = {"longest": (20, 200), "sizes": (20, 64), "dtypes": _DTYPES, "groups": (1, 2, 4)}
    case = drawn(seed, **scope, option_share=1.5)
    case = hardened(dataclasses.replace(case, ragged=None, sinks=False, dropout=0.0), seed)
    with tuned(first="unfused"):
        case.check(route)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@own_routes
def test_its_remainders_serve_a_fused_backward(dtype, route):
    """vmap may map the backward alone, which is then no longer small."""
    case = Case("", lengths=(8, 300), dtype=dtype, edit=offsets(), has_wide_logits=True)
    case = dataclasses.replace(case, has_tf32=True)
    arrays, data, cotangents = case.inputs()
    with tuned(first="unfused", without=("unfused backward",)):
        train = jax.jit(lambda x: case.train(x, data, cotangents, None))
        case.compare(train, arrays, data, cotangents)
    assert {direction for direction, _ in route.ran()} == {"backward"}


@on(BLOCKWISE, DEFAULT)
def test_what_lengths_and_a_window_hide_may_be_nan(route):
    query, key, value, dout = arrays = normal(*[(3, 9, 2, 20)] * 4)
    attend = functools.partial(
        route.attention,
        query_seq_lengths=np.int32([2, 0, 9]),
        key_value_seq_lengths=np.int32([7, 9, 0]),
        local_window_size=(2, 0),
        causal_alignment="bottom_right",
    )

    @jax.jit
    def train(query, key, value, dout):
        out, pullback = jax.vjp(attend, query, key, value)
        return out, *pullback(dout)

    with tuned(first="unfused"):
        clean = jax.tree.map(np.array, train(*arrays))
        for x in arrays:
            x[1:] = np.nan
        query[0, 2:] = dout[0, 2:] = key[0, :3] = key[0, 7:] = value[0, :3] = value[0, 7:] = np.nan
        assert all(map(np.array_equal, train(*arrays), clean))
    route.assert_ran()


def call(rows, queries, keys, heads=(4, 4), size=64, dtype=jnp.bfloat16, **options):
    query = abstract(rows, queries, heads[0], size, dtype=dtype)["query"]
    return abstract(rows, keys, heads[1], size, dtype=dtype) | {"query": query} | options


@pytest.mark.parametrize(
    ("arguments", "is_unfused"),
    [
        (call(8192, 1, 1), True),
        (call(1, 200, 200, **_KEY_MASK), True),
        (call(16, 200, 200, **_KEY_MASK), False),
        (call(1, 200, 200), False),
        (call(2, 30, 30, size=20), True),
        (call(2, 30, 30), False),
        (call(4, 1, 200), True),
        (call(4096, 1, 200, size=16), True),
        (call(4096, 1, 4096, size=16), False),
        (call(64, 4, 4, size=256, dtype=jnp.float32), True),
        (call(4096, 1, 1024, (128, 1), size=20), False),  # Its pairs would outweigh its inputs.
        (call(4, 1, 200, reproducible=True), False),
        (call(4, 1, 200, sinks=np.zeros(4)), False),
        (call(4, 1, 200, implementation="hopper"), False),
    ],
)
def test_which_calls_train_unfused(arguments, is_unfused):
    found = jax_fattn.explain(**arguments, device="H100")
    assert [found.forward_engine == "xla", found.backward_engine == "xla"] == [is_unfused] * 2
    assert any("so small a call" in x for x in found.rewrites) == is_unfused
    assert found.reasons == ()


_CACHES = Case("", (100,), (1, 300), (8, 2), (32, 32))
CHANGES = {
    "lengths": {"kv_lengths": np.arange(100) * 3, "max_logits": True, "residual": True},
    "a key mask": {"mask": (100, 1, 1, 300), "heads": (2, 2)},
    "drafts": {"lengths": (3, 300), "bias": (8, 3, 300), "q_lengths": np.arange(100) % 4},
    "float32": {"lengths": (1, 100), "dtype": jnp.float32, "bias": (100, 8, 1, 100)},
}


@pytest.mark.parametrize("name", CHANGES)
@own_routes
def test_many_small_caches_get_small_blocks(name, route):
    dataclasses.replace(_CACHES, name=name, **CHANGES[name]).check(route)
    assert route.kernels()["portable_forward"]
