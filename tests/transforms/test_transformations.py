import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.problems import packing
from tests.support.routes import (
    cudnn_routes,
    every_route,
    fused_routes,
    primitive_routes,
)

MAPPED, TOKENS = 3, 48
SHAPES = [(2, TOKENS, 4, 16), (2, TOKENS, 2, 16), (2, TOKENS, 2, 32)]


def arguments(*names):
    """Three values of each argument, stacked."""
    rng = np.random.default_rng(1)
    shapes = [(MAPPED, *shape) for shape in (*SHAPES, (1, 4, TOKENS, TOKENS))]
    stacked = dict(zip(("query", "key", "value", "bias"), normal(*shapes), strict=True))
    stacked |= {
        "sinks": rng.normal(size=(MAPPED, 4)).astype(np.float32),
        "scale": np.float32([0.1, 0.2, 0.3]),
        "mask": rng.random((MAPPED, 2, 1, 1, TOKENS)) < 0.8,
        "query_seq_lengths": rng.integers(0, TOKENS, (MAPPED, 2)),
        "key_value_seq_lengths": rng.integers(1, TOKENS, (MAPPED, 2)),
        "segment_ids": packing(*rng.integers(0, 16, (6, 3)), tokens=TOKENS).reshape(MAPPED, 2, -1),
        "dropout_rng": jax.random.split(jax.random.key(0), MAPPED),
        "kv_segment_ids": rng.integers(0, 3, (MAPPED, 2, TOKENS)),
        "key_ranges": rng.integers(0, TOKENS, (MAPPED, 3, 2, 2, TOKENS)),
        "block_mask": rng.random((MAPPED, 4, 3, 3)) < 0.6,
        "local_window_size": np.int32([3, 11, 30]),
    }
    return {name: stacked[name] for name in ("query", "key", "value", *names)}


def attend(route, x):
    rate = 0.3 if "dropout_rng" in x else 0.0
    if "key_ranges" in x:
        x = x | {"key_ranges": [tuple(pair) for pair in x["key_ranges"]]}
    return route.attention(**x, dropout_rate=rate, block_size=16)


def train(function, x):
    """The output, and the gradients of the floating-point arguments."""
    floats = {name: a for name, a in x.items() if jnp.issubdtype(a.dtype, jnp.floating)}
    return with_gradients(lambda floats: function(x | floats))(floats)


def stack(results):
    return jax.tree.map(lambda *x: jnp.stack(x), *results)


@pytest.mark.parametrize(
    ("extra", "mapped"),
    [
        ("", "query key value"),
        ("", "query"),
        ("bias", "value"),
        ("bias", "bias"),
        ("bias mask", "mask"),
        ("sinks scale", "sinks"),
        ("query_seq_lengths key_value_seq_lengths", "key_value_seq_lengths query"),
        ("segment_ids", "segment_ids"),
        ("segment_ids kv_segment_ids block_mask", "kv_segment_ids"),
        ("key_ranges block_mask", "block_mask"),
        ("key_ranges mask", "key_ranges query"),
        ("local_window_size", "local_window_size"),
        ("dropout_rng", "dropout_rng"),
        ("dropout_rng bias", "query"),
    ],
)
@primitive_routes
def test_vmap_equals_a_loop_inside_and_outside_grad(route, extra, mapped):
    stacked, one = arguments(*extra.split()), functools.partial(attend, route)
    axes = {name: 0 if name in mapped.split() else None for name in stacked}
    x = {name: a if axes[name] == 0 else a[0] for name, a in stacked.items()}

    def looped(function, x):
        picks = [{n: a[i] if axes[n] == 0 else a for n, a in x.items()} for i in range(MAPPED)]
        return stack([function(pick) for pick in picks])

    def both(mapper, x):
        return train(functools.partial(mapper, one), x), mapper(functools.partial(train, one), x)

    actual = jax.jit(functools.partial(both, lambda f, x: jax.vmap(f, (axes,))(x)))(x)
    assert_close(actual, jax.jit(functools.partial(both, looped))(x))
    route.assert_ran("forward", "backward")


@fused_routes
def test_nested_vmap_over_inner_axes_is_one_launch(route):
    query, key, value = normal((TOKENS, 5, 4, 3, 16), (TOKENS, 2, 16, 3), (3, TOKENS, 2, 32))

    def nested(implementation):
        one = functools.partial(jax_fattn.attention, is_causal=True, implementation=implementation)
        mapped = jax.vmap(jax.vmap(one, (1, None, None), 2), (3, 3, 0), 1)
        return jax.block_until_ready(jax.jit(with_gradients(mapped))(query, key, value))

    assert_close(nested(route.implementation), nested("xla"))
    assert all("batch=15" in plan for plan in route.plans())
    assert route.launches() == 2
    route.assert_ran("forward", "backward")


@cudnn_routes
def test_a_mapped_causal_mask_still_skips_work(route):
    x = arguments() | {"mask": np.tile(np.tri(TOKENS, dtype=bool), (MAPPED, 2, 1, 1, 1))}
    jax.block_until_ready(train(jax.vmap(functools.partial(attend, route)), x))
    assert [("right=0" in plan, "bias" in plan) for plan in route.plans()] == [(True, False)] * 2


@primitive_routes
def test_vmap_of_ragged_attention(route):
    arrays = normal(*[(MAPPED, *shape[1:]) for shape in SHAPES])
    bounds = np.array([[0, 10, 48], [0, 0, 30], [0, 47, 48]])
    one = functools.partial(jax_fattn.ragged_attention, implementation=route.implementation)

    def looped(*arrays):
        return stack([one(*(x[i] for x in arrays), bounds[i]) for i in range(MAPPED)])

    mapped = with_gradients(lambda *arrays: jax.vmap(one)(*arrays, bounds))
    assert_close(jax.jit(mapped)(*arrays), jax.jit(with_gradients(looped))(*arrays))
    route.assert_ran("forward", "backward")


@primitive_routes
def test_jacrev_and_scan(route):
    query, key = normal((4, 1, 8), (3, 6, 1, 8))

    def jacobian(implementation):
        def layer(x, key):
            return jax_fattn.attention(x, key, key, implementation=implementation), None

        return jax.jit(jax.jacrev(lambda *x: jax.lax.scan(layer, *x)[0], (0, 1)))(query, key)

    assert_close(jacobian(route.implementation), jacobian("xla"))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("extra", ["", "sinks dropout_rng", "key_ranges block_mask"])
@fused_routes
def test_a_saved_checkpoint_name_runs_the_forward_once(route, extra):
    x = {name: a[0] for name, a in arguments(*extra.split()).items()}

    def launches_and_results(policy):
        layer = jax.checkpoint(lambda x: jnp.sin(attend(route, x)), policy=policy)
        before = route.launches()
        results = jax.block_until_ready(train(layer, x))
        return route.launches() - before, results

    saving = jax.checkpoint_policies.save_only_these_names(jax_fattn.CHECKPOINT_NAME)
    (saved, results), (recomputed, same) = map(launches_and_results, (saving, None))
    assert (saved, recomputed) == (2, 3)
    assert_close(results, same)


@cudnn_routes
def test_nothing_unused_is_computed(route):
    query, key, value, bias = normal(*SHAPES, (TOKENS, TOKENS))
    fused = functools.partial(jax_fattn.attention, implementation="cudnn")
    fused(query, key, value).block_until_ready()
    assert "residual" not in route.plans()[0]
    loss = jax.grad(lambda query: fused(query, key, value, bias, return_residual=True)[0].sum())
    loss(query).block_until_ready()
    assert not any("dbias" in plan for plan in route.plans())
    assert route.launches() == 3


@pytest.mark.parametrize(
    "extra",
    [
        "bias sinks scale dropout_rng",
        "segment_ids",
        "mask",
        "key_ranges block_mask segment_ids kv_segment_ids local_window_size",
    ],
)
@primitive_routes
def test_64_bit_mode_changes_nothing(route, extra):
    x = {name: a[0] for name, a in arguments(*extra.split()).items()}
    step = jax.jit(functools.partial(train, functools.partial(attend, route)))
    expected = step(x)
    with jax.enable_x64():
        assert_close(step(x), expected)


def test_float64_is_computed_in_float64():
    with jax.enable_x64():
        query, key, value = normal(*SHAPES, dtype=np.float64)
        logits = np.einsum("btnd,bsnd->bnts", query, key.repeat(2, 2)) / 4
        weights = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        expected = np.einsum("bnts,bsnd->btnd", weights, value.repeat(2, 2))
        np.testing.assert_allclose(jax_fattn.attention(query, key, value), expected, atol=1e-13)


@every_route
def test_dropout_masks_are_independent(route):
    zeros = np.zeros((2, 64, 2, 64), jnp.bfloat16)
    one_hot = np.broadcast_to(np.eye(64, dtype=jnp.bfloat16)[:, None], zeros.shape)

    @jax.jit
    @jax.vmap
    def kept(key):
        x = {"query": zeros, "key": zeros, "value": one_hot, "dropout_rng": key}
        return attend(route, x).swapaxes(1, 2) != 0

    keys = jax.random.split(jax.random.key(0), 3)
    masks = np.asarray(kept(keys))
    assert np.array_equal(masks, kept(keys))
    assert abs(masks.mean() - 0.7) < 0.01
    correlations = np.corrcoef(masks.reshape(12, -1)) - np.eye(12)
    assert np.abs(correlations).max() < 0.08  # Five standard deviations.
    route.assert_ran("forward")


@pytest.mark.parametrize("name", ["segment_ids", "mask"])
@cudnn_routes
def test_max_segments_leaves_the_dropout_mask_alone(route, name):
    (x,) = normal((2, 32, 2, 16))
    ids = packing([10, 22], [5, 7, 20], tokens=32)
    given = ids if name == "segment_ids" else ids[:, None, :, None] == ids[:, None, None]
    options = {name: given, "dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    expected = route.attention(x, x, x, **options)
    for hint in (1, 3):  # Too low, and met.
        np.testing.assert_array_equal(
            route.attention(x, x, x, max_segments=hint, **options), expected
        )
    route.assert_ran("forward")


@every_route
def test_merge_equals_attention_over_all_keys(route):
    arrays = normal(*SHAPES)
    options = {"return_residual": True, "implementation": route.implementation}
    lengths = np.array([TOKENS, 10])

    def whole(*arrays):
        return jax_fattn.attention(*arrays, key_value_seq_lengths=lengths, **options)

    def merged(query, key, value):
        def part(keys):
            left = np.maximum(lengths - keys.start, 0)
            arrays = query, key[:, keys], value[:, keys]
            return jax_fattn.attention(*arrays, key_value_seq_lengths=left, **options)

        return jax_fattn.merge(*(part(slice(start, start + 16)) for start in (0, 16, 32)))

    def results(function):
        def both(*arrays):
            out, residual = function(*arrays)
            return out + residual[..., None] / 4

        return jax.jit(with_gradients(both))(*arrays)

    assert_close(results(merged), results(whole))
    route.assert_ran("forward", "backward")


def test_merging_parts_without_keys_gives_zeros():
    part = (jnp.zeros((3, 2, 8)), jnp.full((3, 2), -jnp.inf))
    (out, residual), pullback = jax.vjp(jax_fattn.merge, part, part)
    assert not out.any() and np.all(residual == -np.inf)
    grads = pullback((jnp.ones_like(out), jnp.ones_like(residual)))
    assert not any(x.any() for x in jax.tree.leaves(grads))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_memory_of_the_xla_route_is_linear(implementation):
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 2, 32), jnp.float32)
        loss = jax.grad(lambda x: jax_fattn.attention(x, x, x, implementation=implementation).sum())
        return jax.jit(loss).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.2 * temporary_bytes(4096)


@every_route
def test_an_infinite_sink_takes_all_the_weight_also_in_a_merge(route):
    (x,) = normal((2, 16, 4, 16))

    def attend(x, sinks):
        options = {"return_residual": True, "query_seq_lengths": [16, 9]}
        with_sinks = route.attention(x, x, x, sinks=sinks, **options)
        return jax_fattn.merge(with_sinks, (x, jnp.zeros(x.shape[:-1])))

    @jax.jit
    def step(sinks):
        (out, residual), pullback = jax.vjp(attend, x, sinks)
        dresidual = jnp.where(sinks[None, None] > 1e3, 0, jnp.ones_like(residual))
        return residual, out, *pullback((x, dresidual))

    residual, *results = map(np.asarray, step(np.float32([np.inf, 1, 3e38, -np.inf])))
    out, dx, dsinks = results
    assert np.all(residual[..., 0] == np.inf)
    assert not out[:, :, ::2].any() and not dx[:, :, ::2].any() and not dsinks[::2].any()
    assert_close(results, step(np.float32([1e4, 1, 1e4, -1e4]))[1:])
    route.assert_ran("forward", "backward")
