"""The mask that our own kernels draw: its statistics, and what it does not depend on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
from jax_fattn.flax import make_attention_fn
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.routes import HOPPER_STAND_IN, on, own_routes, tuned

KEY = np.uint32([0, 5])


def drawn(attend, rows=2, heads=4, queries=256, keys=128, dtype=jnp.bfloat16):
    """[row, head, query, key]. With equal logits and one-hot values, the output is the weights."""
    query, key = (jnp.zeros((rows, n, heads, 16), dtype) for n in (queries, keys))
    value = jnp.broadcast_to(jnp.eye(keys, dtype=dtype)[:, None], (rows, keys, heads, keys))
    return np.asarray(attend(query, key, value)).swapaxes(1, 2) != 0


def dropping(route, rate=0.25, rng=KEY, **options):
    return functools.partial(route.attention, dropout_rate=rate, dropout_rng=rng, **options)


def deviations(product):
    """Of the mean of terms that should be independent, with mean 0 and variance 1."""
    return abs(product.mean()) * product.size**0.5


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
@own_routes
def test_statistics(route, rate):
    masks = [drawn(dropping(route, rate, rng), rows=4) for rng in (KEY, KEY + np.uint32([0, 1]))]
    x, other = ((mask - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for mask in masks)
    assert deviations(x) < 4.5 and deviations(x * other) < 4.5
    for axis, shifts in enumerate([(1,), (1,), (1, 2, 8, 16, 64), (1, 2, 8, 16, 32)]):
        for shift in shifts:
            assert deviations(x * np.roll(x, shift, axis)) < 4.5, (axis, shift)
    square = x[:, :, :128]
    assert deviations((square * square.mT)[..., *np.triu_indices(128, 1)]) < 4.5
    # The four corners of a rectangle come from only four words.
    pairs = x[..., ::2, :] * x[..., 1::2, :]
    assert rate < 0.1 or deviations(pairs[..., ::2] * pairs[..., 1::2]) < 4.5
    for axis in (-1, -2):
        assert x.sum(axis).var() / x.shape[axis] == pytest.approx(1, abs=0.2)
    route.assert_ran("forward")


@own_routes
def test_no_two_rows_or_columns_are_alike(route):
    x = 2.0 * drawn(dropping(route, 0.5)) - 1
    for lines in (x, x.mT):
        likeness = np.triu(lines @ lines.mT, 1) / lines.shape[-1] ** 0.5
        assert abs(likeness).max() < 5.6


@own_routes
def test_the_mask_does_not_depend_on_tiles_or_kernels(route):
    whole = drawn(dropping(route))
    assert np.array_equal(drawn(dropping(route), queries=70, keys=40), whole[..., :70, :40])
    assert np.array_equal(drawn(dropping(route), dtype=jnp.float32), whole)
    assert np.array_equal(drawn(dropping(route, bias=np.zeros((1, 128), np.float32))), whole)
    ahead = np.arange(128) - np.arange(256)[:, None]
    in_window = (ahead >= -77) & (ahead <= 3)
    assert np.array_equal(drawn(dropping(route, local_window_size=(77, 3))), whole & in_window)
    assert np.array_equal(drawn(dropping(route, mask=ahead % 3 > 0)), whole & (ahead % 3 > 0))
    ids = np.arange(128) // 37
    packed = drawn(dropping(route, segment_ids=ids), queries=128)
    assert np.array_equal(packed, whole[:, :, :128] & (ids[:, None] == ids))
    route.assert_ran("forward")


@own_routes
def test_the_mask_does_not_depend_on_vmap(route):
    keys = np.uint32([[0, 1], [0, 2], [0, 3]])

    def mapped(*arrays):
        return jax.vmap(lambda rng: dropping(route, rng=rng)(*arrays))(keys)[1]

    assert np.array_equal(drawn(mapped), drawn(dropping(route, rng=keys[1])))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@on(HOPPER_STAND_IN)
def test_the_mask_does_not_depend_on_sharding(route, kind):
    mesh = jax.make_mesh((4, 2), ("rows", "heads"), (kind, kind))

    def sharded(*arrays):
        placed = jax.device_put(arrays, jax.NamedSharding(mesh, P("rows", None, "heads")))
        return jax.jit(dropping(route))(*placed)

    assert np.array_equal(drawn(sharded, rows=4), drawn(dropping(route), rows=4))


@own_routes
def test_flax_shares_one_mask_among_rows_and_heads(route):
    attend = make_attention_fn(implementation=route.implementation)
    mask = drawn(functools.partial(attend, dropout_rate=0.25, dropout_rng=KEY))
    assert np.all(mask == mask[0, 0]) and mask.mean() == pytest.approx(0.75, abs=0.01)
    route.assert_ran("forward")


@pytest.mark.parametrize("refusing", ["hopper forward", "hopper backward"])
@on(HOPPER_STAND_IN)
def test_a_direction_that_one_kernel_refuses_keeps_the_mask(route, refusing):
    arrays = normal(*[(2, 200, 2, 64)] * 3)
    options = {"dropout_rate": 0.25, "dropout_rng": KEY}
    expected = with_gradients(functools.partial(route.attention, **options))(*arrays)
    with tuned(without=(refusing,)):
        results = with_gradients(functools.partial(jax_fattn.attention, **options))(*arrays)
    assert_close(results, expected)
    assert route.own_calls("portable").total() == 1
    route.assert_ran("forward", "backward")
