"""What `quantization` takes, and where it leads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
import jax_fattn.flax
from tests.support.helpers import assert_close, normal
from tests.support.routes import HOPPER_STAND_IN, on, tuned


def explained(tokens=32768, size=128, dtype=jnp.bfloat16, queries=None, device="H100", **options):
    query, key = (
        jax.ShapeDtypeStruct((1, n, 16, size), dtype) for n in (queries or tokens, tokens)
    )
    return jax_fattn.explain(query, key, key, device=device, **options)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ({"quantization": "int8"}, "the logits are computed in int8"),
        ({"quantization": "int8", "size": 256, "is_causal": True}, "in int8"),
        ({"quantization": "int8_fp8", "tokens": 4096}, "the values' product in FP8"),
        ({"quantization": "int8_fp8", "size": 64, "dtype": jnp.float16}, "in FP8"),
        ({"quantization": "int8_fp8", "block_mask": np.tri(256, dtype=bool)}, "in FP8"),
        ({"dtype": jnp.float8_e4m3fn, "tokens": 5}, "both products are computed in FP8"),
        ({"dtype": jnp.float8_e5m2, "sinks": np.zeros(16)}, "both products are computed in FP8"),
    ],
    ids=str,
)
def test_explain_names_the_products(call, text):
    found = explained(**call)
    assert (found.forward_engine, found.backward_engine) == ("hopper", None)
    assert text in found.rewrites[0] and "16 bits" not in str(found)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"tokens": 1024}, "no faster"),
        ({"queries": 1}, "no faster"),
        ({"local_window_size": 256}, "no faster"),
        ({"size": 64}, "no faster"),
        ({"size": 96}, "head sizes of 64, 128 or 256"),
        ({"logits_soft_cap": 30}, "logits_soft_cap"),
        ({"alibi_slopes": np.ones(16)}, "alibi_slopes"),
        ({"return_max_logits": True}, "return_max_logits"),
        ({"device": "A100"}, "Hopper"),
        ({"implementation": "cudnn"}, 'implementation="cudnn"'),
        (
            {"queries": 20000, "local_window_size": 9000, "causal_alignment": "bottom_right"},
            "before the window",
        ),
    ],
    ids=str,
)
def test_explain_says_why_a_call_stays_in_16_bits(call, reason):
    found = explained(quantization="int8", **call)
    assert found.forward_engine in ("hopper", "portable", "cudnn")
    assert "computed in 16 bits" in found.rewrites[0] and reason in found.rewrites[0]


def test_many_short_fp8_rows_are_widened_rather_than_padded():
    x = jax.ShapeDtypeStruct((4096, 8, 16, 128), jnp.float8_e4m3fn)
    assert "would be padded" in jax_fattn.explain(x, x, x, device="H100").rewrites[0]


def test_it_is_never_on_by_default():
    assert "int8" not in str(explained())


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_cpu_computes_in_16_bits(implementation):
    (x,) = normal((1, 9, 2, 64))
    with jax.default_device(jax.devices("cpu")[0]):
        found, plain = (
            jax_fattn.attention(x, x, x, quantization=name, implementation=implementation)
            for name in ("int8_fp8", None)
        )
    np.testing.assert_array_equal(found, plain)


@pytest.mark.parametrize(
    ("name", "dtype", "error", "message"),
    [
        ("fp8", jnp.bfloat16, ValueError, "quantization must be one of None, 'int8', 'int8_fp8'"),
        (True, jnp.bfloat16, ValueError, "quantization must be one of"),
        ("int8", jnp.float32, TypeError, "quantization is for .* Cast query, key and value"),
        ("int8", jnp.float8_e4m3fn, TypeError, "quantization is for .* Leave it out"),
    ],
)
def test_bad_arguments_are_named(name, dtype, error, message):
    x = jnp.ones((1, 4, 1, 64), dtype)
    with pytest.raises(error, match=message):
        jax_fattn.attention(x, x, x, quantization=name)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_a_derivative_raises(differentiate):
    def loss(x):
        return jax_fattn.attention(x, x, x, quantization="int8").sum()

    with pytest.raises(TypeError, match="To train, pass quantization=None"):
        differentiate(loss)(jnp.ones((1, 4, 1, 64), jnp.bfloat16))


@on(HOPPER_STAND_IN)
def test_flax_passes_it_on(route):
    function = jax_fattn.flax.make_attention_fn(quantization="int8")
    ours, theirs = (
        nn.MultiHeadAttention(2, jnp.bfloat16, attention_fn=x)
        for x in (function, nn.dot_product_attention)
    )
    (x,) = normal((1, 20, 128))
    parameters = theirs.init(jax.random.key(0), x)
    with tuned(first="eight bits"):
        assert_close(ours.apply(parameters, x), theirs.apply(parameters, x))
    assert set(route.kernels()) == {"hopper_forward_8_bits"}


@pytest.mark.parametrize("strategy", ["ring", "all_gather", "all_to_all", "heads", "tokens"])
@on(HOPPER_STAND_IN)
def test_every_split_over_devices_keeps_8_bits(strategy, route):
    arrays = normal(*[(1, 64, 4, 64)] * 3)
    options = {"is_causal": True, "quantization": "int8_fp8"}
    spec = P(None, None, "x") if strategy == "heads" else P(None, "x")
    kind = jax.sharding.AxisType.Auto if strategy == "heads" else jax.sharding.AxisType.Explicit

    def attend(*arrays):
        if strategy in ("heads", "tokens"):
            return jax_fattn.attention(*arrays, **options)
        return jax.shard_map(
            lambda *x: jax_fattn.context_parallel_attention(
                *x, axis_name="x", strategy=strategy, **options
            ),
            out_specs=spec,
        )(*arrays)

    exact = jax_fattn.attention(*arrays, is_causal=True, implementation="xla")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))), tuned(first="eight bits"):
        assert_close(jax.jit(attend)(*jax.device_put(arrays, spec)), exact)
    assert set(route.kernels()) == {"hopper_forward_8_bits"}
