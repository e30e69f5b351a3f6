"""`key_indices` under JAX's transformations, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_fattn
from tests.support.helpers import assert_close, count_ops, mesh_of, normal, with_gradients
from tests.support.routes import BLOCKWISE, HOPPER, HOPPER_STAND_IN, on


def inputs(form, rows=4, kv_heads=2, dtype=jnp.bfloat16):
    size = 512 if form == "latent" else 16
    arrays = normal((rows, 8, 4, size), (rows, 24, kv_heads, size), dtype=dtype)
    return *arrays, np.random.default_rng(0).integers(-1, 7, (rows, 8, kv_heads, 3), np.int32)


def attend(form, implementation, query, key, indices, **options):
    options |= {"value_head_size": 512} if form == "latent" else {"key_block_size": 4}
    return jax_fattn.attention(
        query,
        key,
        None if form == "latent" else 2 * key,
        key_indices=indices,
        is_causal=True,
        causal_alignment="bottom_right",
        implementation=implementation,
        **options,
    )


def train(form, implementation, query, key, indices):
    def forward(query, key):
        return attend(form, implementation, query, key, indices, return_key_weights=True)

    out, pullback, weights = jax.vjp(forward, query, key, has_aux=True)
    return out, weights, *pullback(out)


@pytest.mark.parametrize(
    ("form", "kind", "kv_heads", "is_shared"),
    [
        ("blocks", AxisType.Auto, 2, False),
        ("latent", AxisType.Auto, 2, True),
        ("latent", AxisType.Explicit, 1, False),
        ("blocks", AxisType.Explicit, 2, False),
    ],
)
@on(HOPPER_STAND_IN, BLOCKWISE)
def test_batch_and_heads_need_no_gather(form, kind, kv_heads, is_shared, route):
    query, key, indices = inputs(form, kv_heads=kv_heads)
    arrays = query, key, indices[:, :, 0] if is_shared else indices
    step = jax.jit(functools.partial(train, form, route.implementation))
    expected, by_head = step(*arrays), P("batch", None, "heads")
    of_keys = by_head if kv_heads > 1 else P("batch")
    with jax.set_mesh(mesh_of(kind, batch=4, heads=2)):
        placed = jax.device_put(arrays, (by_head, of_keys, P("batch") if is_shared else of_keys))
        compiled = step.lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    assert not any(count_ops(compiled, "all-gather", "all-to-all").values())
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x")], ids=["tokens", "many shards"])
@on(HOPPER_STAND_IN)
def test_other_splits_of_an_explicit_mesh(spec, route):
    query, key, indices = inputs("blocks")
    step = jax.jit(functools.partial(train, "blocks", "hopper"))
    expected = step(query, key, indices)
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=4)):
        placed = jax.device_put((query, key, indices), (spec, P(*spec[:2]), P(*spec[:2])))
        assert_close(step(*placed), expected)


@pytest.mark.parametrize("form", ["latent", "blocks"])
@on(HOPPER_STAND_IN, HOPPER)
def test_lists_are_data_under_vmap_scan_and_remat(form, route):
    query, key, indices = inputs(form)
    traces = []

    @jax.jit
    def mapped(indices):
        traces.append(indices)
        return jax.vmap(functools.partial(train, form, "hopper"), (0, None, 0))(
            query, key[0], indices
        )

    def scanned(query):
        layer = jax.checkpoint(lambda x: attend(form, "hopper", x[0], key[0], x[1]))
        return jax.lax.map(layer, (query, indices))

    for own in (indices[::-1], indices):
        rows = jnp.broadcast_to(key[0], key.shape)
        expected = jax.jit(functools.partial(train, form, "xla"))(query, rows, own)
        assert_close(mapped(own), expected)
    out, pullback = jax.vjp(scanned, query)
    assert_close((out, *pullback(out)), (expected[0], expected[2]))
    assert len(traces) == 1
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, HOPPER)
def test_a_latents_hessian_product_joins_our_kernels_and_xla(route):
    query, key, indices = inputs("latent", rows=1, kv_heads=1)

    def product(implementation):
        step = with_gradients(lambda *x: attend("latent", implementation, *x, indices))
        return jax.jit(lambda *x: jax.jvp(step, x, jax.tree.map(jnp.flip, x)))(query, key)

    with pytest.warns(jax_fattn.FallbackWarning, match="key_indices"):
        assert_close(product(None), product("xla"))
    route.assert_ran("forward", "backward")


def test_an_export_with_symbolic_shapes():
    arrays = inputs("blocks", dtype=jnp.float32)
    step = jax.jit(functools.partial(train, "blocks", None))
    shapes = jax.export.symbolic_args_specs(arrays, ("b, t, _, _", "b, s, _, _", "b, t, _, _"))
    assert_close(jax.export.export(step)(*shapes).call(*arrays), step(*arrays))
