"""What a bias and ALiBi cost: in memory, in passes, and in tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
from examples import triangle_attention
from tests.support import stand_in
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, OWN, PLAIN, STAND_IN, on, own_routes


def temporary_bytes(function, *shapes):
    abstract = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return jax.jit(function).lower(*abstract).compile().memory_analysis().temp_size_in_bytes


def gradients_of(attend, count=4):
    return jax.grad(lambda *x: attend(*x).astype(jnp.float32).sum(), range(count))


@pytest.mark.parametrize("source", ["batch", "vmap", "two vmaps", "vmap in a checkpoint"])
@own_routes
def test_a_shared_bias_needs_no_memory_for_each_row(route, source):
    rows, tokens, heads, attend = (256, 1), 512, 2, route.attention
    over_rows = functools.partial(jax.vmap, in_axes=(0, 0, 0, None))
    attend = {
        "batch": attend,
        "vmap": over_rows(attend),
        "two vmaps": over_rows(over_rows(attend)),
        "vmap in a checkpoint": jax.checkpoint(over_rows(attend)),
    }[source]
    shapes = [*[(*rows, tokens, heads, 16)] * 3, (heads, tokens, tokens)]
    bytes_of_all_pairs = 2 * rows[0] * heads * tokens**2
    assert temporary_bytes(gradients_of(attend), *shapes) < bytes_of_all_pairs // 2


@on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN, OWN)
def test_vmap_inside_and_outside_the_gradient(route):
    query, key, bias = normal((5, 80, 2, 16), (5, 72, 2, 16), (2, 80, 72))
    mask = np.random.default_rng(0).random((5, 1, 1, 72)) < 0.8
    expected = with_gradients(functools.partial(PLAIN.attention, mask=mask))(query, key, key, bias)
    mapped = jax.vmap(route.attention, (0, 0, 0, None, 0))
    train = jax.jit(with_gradients(lambda *x: mapped(*x, mask)))
    assert_close(train(query, key, key, bias), expected)
    each = jax.vmap(gradients_of(route.attention), (0, 0, 0, None))(query, key, key, bias)[3]
    assert_close(each[3], gradients_of(PLAIN.attention)(query[3], key[3], key[3], bias)[3])
    route.assert_ran("forward", "backward")


@on(OWN)
def test_the_gradient_of_a_bias_is_made_only_if_asked_for(route):
    x, bias = normal((3, 300, 2, 64), (2, 300, 300))
    for count, passes in ((3, 0), (4, 1)):
        route.forget_calls()
        jax.block_until_ready(gradients_of(route.attention, count)(x, x, x, bias))
        assert route.kernels()[f"{route.implementation}_dbias"] == passes


@pytest.mark.parametrize("hidden", [-np.inf, -1e9, float(jnp.finfo(jnp.bfloat16).min)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@own_routes
def test_an_additive_mask_skips_its_hidden_tiles(route, dtype, hidden):
    """A value that was read would spoil the result, even with a weight of zero."""
    query, value = normal(*[(1, 640, 2, 64)] * 2, dtype=dtype)
    bias = np.where(np.arange(640) < 128, 0, hidden).astype(dtype) * np.ones((640, 1), dtype)
    spoilt = np.where(np.arange(640)[:, None, None] < 384, value, np.nan).astype(dtype)
    train = jax.jit(with_gradients(route.attention))
    for x, y in zip(
        train(query, query, spoilt, bias), train(query, query, value, bias), strict=True
    ):
        assert_close(x, y)
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN)
def test_a_key_mask_beside_a_bias_needs_no_list_of_tiles(route):
    x, bias = normal((2, 600, 2, 16), (1, 2, 600, 600))
    mask = np.random.default_rng(0).random((2, 1, 1, 600)) < 0.9
    jax.block_until_ready(jax.jit(route.attention)(x, x, x, bias, mask))
    (call,) = stand_in.own_calls()
    assert call.endswith("head_size=16 bias kept_keys hopper_forward")


@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_alibi_needs_no_array_of_logits(route):
    attend = functools.partial(route.attention, alibi_slopes=np.float32([0.5, 0.01]))
    assert temporary_bytes(gradients_of(attend, 3), *[(1, 32768, 2, 16)] * 3) < 32768**2 // 2


@on(PLAIN, BLOCKWISE)
def test_alibi_slopes_may_be_mapped(route):
    (x,), slopes = normal((2, 9, 2, 8), dtype=np.float32), np.float32([[0.5, 0.1], [0.2, 0.0]])

    def attend(slopes):
        return route.attention(x, x, x, alibi_slopes=slopes)

    assert_close(jax.vmap(attend)(slopes)[1], attend(slopes[1]))


@pytest.mark.parametrize(
    ("slopes", "error", "words"),
    [
        (np.ones(3), ValueError, r"alibi_slopes has shape \(3,\).*one for each query head"),
        (0.5, ValueError, "alibi_slopes has shape"),
        (np.ones((3, 4)), ValueError, "alibi_slopes has shape.*broadcast"),
        (np.ones(4, bool), TypeError, "alibi_slopes must hold real numbers"),
    ],
)
def test_bad_slopes(slopes, error, words):
    (x,) = normal((2, 8, 4, 8))
    with pytest.raises(error, match=words):
        jax_fattn.attention(x, x, x, alibi_slopes=slopes)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("rows", "bias_shape"),
    [(16, (1, 4, 70, 70)), (16, (1, 1, 70, 70)), (4, (4, 1, 70, 70)), (8, (1, 4, 1, 70))],
)
@on(HOPPER_STAND_IN)
def test_shards_sum_the_gradient_of_a_shared_bias(route, rows, bias_shape, dtype, kind):
    mesh = jax.make_mesh((4, 2), ("rows", "heads"), (kind, kind))
    x, bias = normal((rows, 70, 4, 64), bias_shape, dtype=dtype)
    train = gradients_of(functools.partial(route.attention, alibi_slopes=np.arange(4) / 64))
    expected = jax.jit(train)(x, x, x, bias)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, P("rows", None, "heads"))
        compiled = jax.jit(train).lower(sharded, sharded, sharded, bias).compile()
        assert "all-gather" not in compiled.as_text() or kind == jax.sharding.AxisType.Auto
        assert_close(compiled(sharded, sharded, sharded, bias), expected)


@own_routes
def test_triangle_attention_agrees_with_plain_attention(route):
    pairs, mask = triangle_attention.random_pairs(72, channels=16)
    attends = triangle_attention.fused, triangle_attention.plain
    models = [triangle_attention.TriangleAttention(attend) for attend in attends]
    with jax.numpy_rank_promotion("allow"):
        variables = jax.eval_shape(models[1].init, jax.random.key(0), pairs, mask)
        variables = jax.tree.map(lambda x: 0.2 * normal(x.shape, dtype=x.dtype)[0], variables)
        ours, plain = (
            triangle_attention.training_step(model)(variables, pairs, mask) for model in models
        )
    assert_close(ours, plain)
    route.assert_ran("forward", "backward")
