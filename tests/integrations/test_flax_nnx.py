import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_fattn
import jax_fattn.flax as ours
from tests.integrations.flax_inputs import IDS, MASK_FORMS, X, packed_causal_mask
from tests.support.helpers import assert_close, normal
from tests.support.routes import HOPPER_STAND_IN, OWN, on

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_module(kind=nnx.MultiHeadAttention, **options):
    return kind(4, 64, **{"num_kv_heads": 2, "decode": False, "rngs": nnx.Rngs(0)} | options)


def test_nnx_with_grouped_heads_and_is_causal():
    mask = nn.make_attention_mask(IDS, IDS, jnp.equal)
    mine, stock = nnx_module(attention_fn=ours.attention_fn), nnx_module()
    assert_close(mine(X, mask=mask, is_causal=True), stock(X, mask=mask, is_causal=True))


def test_nnx_drop_in_shares_checkpoints_and_takes_segments():
    mine, stock = nnx_module(ours.nnx.MultiHeadAttention, rngs=nnx.Rngs(1)), nnx_module()
    assert jax.tree.structure(nnx.state(mine)) == jax.tree.structure(nnx.state(stock))
    nnx.update(mine, nnx.state(stock))
    out = nnx.jit(lambda module, ids: module(X, is_causal=True, segment_ids=ids))(mine, IDS)
    assert_close(out, stock(X, mask=packed_causal_mask(IDS)))


@pytest.mark.parametrize(("options", "mask"), MASK_FORMS)
def test_the_drop_in_takes_every_form_of_mask(options, mask):
    assert_close(nnx_module(ours.nnx.MultiHeadAttention)(X, **options), nnx_module()(X, mask=mask))


def test_the_drop_in_decodes_with_is_causal():
    module = nnx_module(ours.nnx.MultiHeadAttention)
    module.init_cache(X.shape)
    steps = [module(X[:, i : i + 1], decode=True, is_causal=True) for i in range(4)]
    assert_close(jnp.concatenate(steps, 1), nnx_module()(X[:, :4], is_causal=True))
    with pytest.raises(ValueError, match="segment_ids"):
        module(X[:, :1], decode=True, segment_ids=IDS[:, :1])


def test_flaxs_module_decodes_with_is_causal():
    function = ours.attention_fn
    # Passes is_causal on while decoding, as flax does before 0.12.11.
    module = nnx_module(attention_fn=lambda *x, **kw: function(*x, **kw | {"is_causal": True}))
    module.init_cache(X.shape)
    steps = [module(X[:, i : i + 1], decode=True, is_causal=True) for i in range(4)]
    assert_close(jnp.concatenate(steps, 1), module(X[:, :4], is_causal=True))


def test_the_drop_in_keeps_is_causal_for_one_query_that_is_not_decoded():
    options = {"mask": jnp.ones((2, 1, 1, 24)), "is_causal": True}
    mine, stock = nnx_module(ours.nnx.MultiHeadAttention), nnx_module()
    assert_close(mine(X[:, :1], X, **options), stock(X[:, :1], X, **options))


def test_the_drop_in_may_be_assigned_to_flaxs_name(monkeypatch):
    expected = nnx_module()(X, is_causal=True)
    monkeypatch.setattr(nnx, "MultiHeadAttention", ours.nnx.MultiHeadAttention)
    assert_close(nnx_module(nnx.MultiHeadAttention)(X, is_causal=True), expected)


def test_weights_are_sown():
    options = {"mask": packed_causal_mask(IDS), "sow_weights": True}

    def sown(module):
        call = nnx.capture(lambda module: module(X, **options), nnx.Intermediate)
        return jax.tree.leaves(call(module))

    assert_close(sown(nnx_module(ours.nnx.MultiHeadAttention)), sown(nnx_module()))


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(TypeError, match="does not take segment_ids"):
        nnx_module(ours.nnx.MultiHeadAttention, attention_fn=nnx.dot_product_attention)(
            X, segment_ids=IDS
        )


def test_nnx_has_tangents():
    def tangent(module):
        return jax.jvp(lambda x: module(x, is_causal=True), [X], [X[:, ::-1]])

    assert_close(tangent(nnx_module(ours.nnx.MultiHeadAttention)), tangent(nnx_module()))


def test_a_module_takes_lists_of_keys_in_its_call():
    module = ours.nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    (x,), own = normal((1, 12, 16), dtype=jnp.float32), jnp.arange(12)[None, :, None] // 4
    listed = module(x, key_indices=own, key_block_size=4)
    assert_close(listed, module(x, segment_ids=own[..., 0]))


@on(HOPPER_STAND_IN, OWN)
def test_an_unedited_module_trains_and_decodes_under_the_override(route):
    # With dropout, flax's function does not pass through jax.nn's.
    module = nnx_module(dropout_rate=0.1, deterministic=True, dtype=jnp.bfloat16)

    def run():
        module.init_cache(X.shape, jnp.bfloat16)
        step = nnx.jit(lambda module, x: module(x, decode=True))
        out, pullback = jax.vjp(lambda x: module(x, is_causal=True), X)
        return out, pullback(out), [step(module, X[:, i : i + 1]) for i in range(3)]

    expected = run()
    assert not route.ran()
    with jax_fattn.override(implementation=route.implementation):
        assert_close(run(), expected)
    route.assert_ran("forward", "backward")
    assert route.own_calls()["forward"] > 1
