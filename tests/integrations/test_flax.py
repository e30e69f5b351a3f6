import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jax_fattn.flax as ours
from tests.integrations.flax_inputs import IDS, MASK_FORMS, X, packed_causal_mask
from tests.support.helpers import assert_close, run_python, with_gradients
from tests.support.routes import cudnn_routes, fused_routes, own_routes

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")
KEY = jax.random.key(0)
FUSED = ours.make_attention_fn(implementation="cudnn")


def linen_pair(function=ours.attention_fn, **options):
    """Our module, flax's, and variables for both."""
    stock = nn.MultiHeadDotProductAttention(4, **options)
    return stock.clone(attention_fn=function), stock, stock.init(KEY, X, deterministic=True)


def test_linen_with_a_float_mask():
    mine, stock, variables = linen_pair(normalize_qk=True, precision="highest")

    def results(module):
        return jax.value_and_grad(
            lambda x: jnp.square(module.apply(variables, x, mask=packed_causal_mask(IDS))).sum()
        )(X)

    assert_close(results(mine), results(stock))


def test_linen_drop_in_shares_checkpoints_and_takes_segments():
    class Parent(nn.Module):
        kind: type

        @nn.compact
        def __call__(self, x, **options):
            return self.kind(4, normalize_qk=True)(x, **options)

    mine = Parent(ours.linen.MultiHeadDotProductAttention)
    stock = Parent(nn.MultiHeadDotProductAttention)
    variables = mine.init(KEY, X)
    assert serialization.to_bytes(variables) == serialization.to_bytes(stock.init(KEY, X))
    expected = stock.apply(variables, X, mask=packed_causal_mask(IDS))
    assert_close(mine.apply(variables, X, is_causal=True, segment_ids=IDS), expected)
    assert_close(mine.apply(variables, X), stock.apply(variables, X))


@pytest.mark.parametrize(("options", "mask"), MASK_FORMS)
def test_every_form_of_mask_is_taken_by_the_drop_in_or_bound(options, mask):
    bound, stock, variables = linen_pair(ours.make_attention_fn(**options))
    drop_in = ours.linen.MultiHeadDotProductAttention(4)
    expected = stock.apply(variables, X, mask=mask)
    assert_close(bound.apply(variables, X), expected)
    assert_close(drop_in.apply(variables, X, **options), expected)
    with pytest.raises(ValueError, match="given both"):
        drop_in.clone(attention_fn=bound.attention_fn).apply(variables, X, **options)


def decode_linen(module, variables, **options):
    module = module.clone(decode=True)
    cache = jax.tree.map(jnp.zeros_like, jax.eval_shape(module.init, KEY, X)["cache"])

    def step(cache, x):
        out, changed = module.apply(
            variables | {"cache": cache}, x[:, None], mutable=["cache"], **options
        )
        return changed["cache"], out[:, 0]

    return jax.lax.scan(step, cache, X.swapaxes(0, 1))[1].swapaxes(0, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"local_window_size": (5, 0), "causal_alignment": "bottom_right"},
        {"is_causal": True, "alibi_slopes": np.float32([1, 0.5, 0.25, 0.125])},
        {"is_causal": True, "score_mod": lambda s, b, h, q, k: s * jnp.cos(q - 2 * k + h)},
        {"mask_mod": lambda b, h, q, k: (k <= q) & ((q - k) % 3 == 0)},
    ],
)
def test_decoding_with_bound_options_equals_the_whole_sequence(options):
    mine, _, variables = linen_pair(ours.make_attention_fn(**options))
    assert_close(decode_linen(mine, variables), mine.apply(variables, X))


def test_the_drop_in_decodes_with_is_causal():
    _, stock, variables = linen_pair()
    decoded = decode_linen(ours.linen.MultiHeadDotProductAttention(4), variables, is_causal=True)
    assert_close(decoded, stock.apply(variables, X, mask=nn.make_causal_mask(IDS)))


@pytest.mark.parametrize("kind", ["causal", "padding", "packing", "decode"])
@cudnn_routes
def test_flax_masks_reach_kernels_that_skip_work(route, kind):
    mine, stock, variables = linen_pair(FUSED, dtype=jnp.bfloat16)
    masks = {
        "causal": nn.make_causal_mask,
        "padding": lambda ids: nn.make_attention_mask(ids >= 0, ids < 2),
        "packing": packed_causal_mask,
    }
    if kind == "decode":
        token = X[:, :1]
        cache = mine.clone(decode=True, attention_fn=nn.dot_product_attention).init(KEY, X)["cache"]
        results = [
            module.clone(decode=True).apply(variables | {"cache": cache}, token, mutable=["cache"])[
                0
            ]
            for module in (mine, stock)
        ]
    else:
        run = jax.jit(
            lambda module, ids: module.apply(variables, X, mask=masks[kind](ids)), static_argnums=0
        )
        results = [run(module, IDS) for module in (mine, stock)]
    assert_close(*results)
    route.assert_ran("forward")
    assert not any("bias" in plan for plan in route.plans())


@fused_routes
def test_a_float32_model_can_compute_in_bfloat16(route):
    mine, stock, variables = linen_pair()
    jax.clear_caches()  # The engine is chosen while lowering.
    route.forget_calls()
    cast = mine.clone(attention_fn=ours.make_attention_fn(compute_dtype=jnp.bfloat16))
    with route.as_the_default():
        out = cast.apply(variables, X)
    assert out.dtype == np.float32
    assert_close(out.astype(jnp.bfloat16), stock.apply(variables, X))
    route.assert_ran("forward")


@own_routes
@pytest.mark.filterwarnings("error::jax_fattn.FallbackWarning")
def test_a_float32_model_is_fused(route):
    mine, stock, variables = linen_pair()
    with jax.default_matmul_precision("highest"):
        assert_close(
            *(jax.grad(lambda x, m=m: m.apply(variables, x).sum())(X) for m in (mine, stock))
        )
    assert route.own_calls("portable") == route.own_calls() == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("is_shared", [False, True])
def test_dropout(is_shared):
    zeros = np.zeros((2, 32, 2, 32), np.float32)
    one_hot = np.broadcast_to(np.eye(32, dtype=np.float32)[:, None], zeros.shape)
    attend = functools.partial(ours.attention_fn, zeros, zeros, one_hot, dropout_rate=0.25)
    kept = np.asarray(attend(dropout_rng=KEY, broadcast_dropout=is_shared)) != 0
    assert abs(kept.mean() - 0.75) < 0.06
    assert np.all(kept == kept[:1, :, :1]) == is_shared
    assert np.all(attend(deterministic=True))

    mine, stock, variables = linen_pair(dropout_rate=0.5, broadcast_dropout=is_shared)
    dropped = mine.apply(variables, X, deterministic=False, rngs={"dropout": KEY})
    assert not np.allclose(dropped, stock.apply(variables, X, deterministic=True), atol=0.05)


def test_weights_are_sown():
    mine, stock, variables = linen_pair()
    options = {"mask": packed_causal_mask(IDS), "sow_weights": True}
    assert_close(
        *(m.apply(variables, X, **options, mutable=["intermediates"]) for m in (mine, stock))
    )


@pytest.mark.parametrize("is_forced", [False, True])
def test_sown_weights_have_flaxs_dtype_and_its_digits(is_forced):
    mine, stock, variables = linen_pair(dtype=jnp.bfloat16, force_fp32_for_softmax=is_forced)
    (actual,), (expected,) = (
        jax.tree.leaves(m.apply(variables, X, sow_weights=True, mutable=["intermediates"])[1])
        for m in (mine, stock)
    )
    assert actual.dtype == expected.dtype == (jnp.float32 if is_forced else jnp.bfloat16)
    assert_close(actual.astype(jnp.bfloat16), expected)
    assert_close(actual.sum(-1), np.ones(actual.shape[:-1]))


def test_attention_fn_takes_the_keywords_of_both_of_flaxs_functions():
    x = X.reshape(2, 24, 4, 16)
    expected = nn.dot_product_attention(x, x, x)
    assert_close(ours.attention_fn(x, x, x, einsum_dot_general=jax.lax.dot_general), expected)

    def promote(arrays, dtype):
        assert dtype == jnp.float32
        return [jnp.asarray(x, jnp.bfloat16) for x in arrays]

    out = ours.attention_fn(x, x, x, dtype=jnp.float32, promote_dtype=promote)
    assert out.dtype == jnp.bfloat16
    assert_close(out, expected)
    whole = x.astype(np.int32)
    assert_close(*(f(whole, whole, whole) for f in (ours.attention_fn, nn.dot_product_attention)))


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(ValueError, match="einsum_dot_general"):
        ours.attention_fn(X, X, X, einsum_dot_general=lambda *args, **kwargs: None)
    einsums = {
        f"{name}_einsum_cls": lambda: jnp.einsum
        for name in ("qk_attn_weights", "attn_weights_value")
    }
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        ours.linen.MultiHeadDotProductAttention(4, **einsums).init(KEY, X)
    with pytest.raises(TypeError, match="does not take causal"):
        ours.make_attention_fn(causal=True)


def test_the_package_works_without_flax():
    program = """
import sys
sys.modules["flax"] = None
import jax_fattn
try:
    import jax_fattn.flax
except ImportError as error:
    print(error)
"""
    assert "pip install 'jax-fattn[flax]'" in run_python("-c", program)


def test_linen_works_where_nnx_does_not_import():
    program = """
import sys
sys.modules["flax.nnx"] = None
import jax
import jax_fattn.flax
module = jax_fattn.flax.linen.MultiHeadDotProductAttention(2)
x = jax.numpy.ones((1, 4, 8))
print(*module.init(jax.random.key(0), x, sow_weights=True, mutable=True))
try:
    jax_fattn.flax.nnx
except ImportError as error:
    print(error)
"""
    sown, refusal = run_python("-c", program, JAX_PLATFORMS="cpu").splitlines()
    assert "intermediates" in sown and "flax.nnx" in refusal


@fused_routes
def test_a_module_trains_on_the_engine_that_its_attention_fn_names(route):
    function = ours.make_attention_fn(implementation=route.implementation, is_causal=True)
    mine, stock, variables = linen_pair(function, dtype=jnp.bfloat16)
    actual = jax.jit(with_gradients(lambda x: mine.apply(variables, x)))(X)
    mask = nn.make_causal_mask(IDS)
    assert_close(actual, jax.jit(with_gradients(lambda x: stock.apply(variables, x, mask=mask)))(X))
    route.assert_ran("forward", "backward")


@own_routes
def test_linen_has_tangents_and_second_derivatives(route):
    function = ours.make_attention_fn(implementation=route.implementation)
    mine, stock, variables = linen_pair(function, precision="highest")

    def results(module):
        def loss(variables):
            return jnp.sin(module.apply(variables, X, mask=packed_causal_mask(IDS))).sum()

        (_, tangent), (_, product) = (
            jax.jvp(f, [variables], [variables]) for f in (loss, jax.grad(loss))
        )
        return tangent, product["params"]["query"]["kernel"]

    assert_close(*(jax.jit(functools.partial(results, x))() for x in (mine, stock)))
    route.assert_ran("forward", "tangent", "second")
