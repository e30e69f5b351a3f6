import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support import cases
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.routes import BLOCKWISE, STAND_IN, on

QUERY, KEY, BIAS = normal((2, 16, 4, 8), (2, 16, 2, 8), (16, 16))
CALL = {"query": QUERY, "key": KEY, "value": KEY}
IDS = np.int32([[0] * 6 + [1] * 10, [2] * 15 + [-1]])


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ({"key_value_seq_lengths": [3, 16]}, {"key_value_seq_lengths": jnp.int32([3, 16])}),
        ({"query_seq_lengths": np.int64([2**40, -(2**32) + 5])}, {"query_seq_lengths": [16, 0]}),
        ({"query_seq_lengths": np.uint32([2**32 - 1, 4])}, {"query_seq_lengths": [16, 4]}),
        ({"query_seq_lengths": np.uint8(7)}, {"query_seq_lengths": [7, 7]}),
        ({"local_window_size": [np.int64(3), 1]}, {"local_window_size": (3, 1)}),
        ({"local_window_size": np.int32(2)}, {"local_window_size": (2, 2)}),
        ({"local_window_size": (10**12, 0)}, {"is_causal": True}),
        ({"segment_ids": IDS.astype(np.int64) << 32}, {"segment_ids": IDS}),
        ({"segment_ids": jnp.uint32(IDS[0]) + jnp.uint32(2**31)}, {"segment_ids": IDS[[0, 0]]}),
        ({"segment_ids": IDS.tolist(), "max_segments": np.int8(1)}, {"segment_ids": IDS}),
        ({"scale": np.float16(0.5), "is_causal": np.True_}, {"scale": 0.5, "is_causal": True}),
        ({"scale": jnp.float32(2), "logits_soft_cap": 3}, {"scale": 2.0, "logits_soft_cap": 3.0}),
        (
            {"bias": BIAS, "mask": BIAS[0] > 0},
            {"bias": BIAS[None, None], "mask": BIAS[None, None, :1] > 0},
        ),
        ({"bias": 3.0, "mask": True}, {}),
        ({"key_ranges": [[-(10**30), 10**30]], "block_mask": True, "block_size": 10**12}, {}),
        ({"key_ranges": ((np.uint8(0), list(range(1, 17))),)}, {"is_causal": True}),
        ({"key_ranges": [(0, np.int64([[2**40], [3]]))]}, {"key_value_seq_lengths": [16, 3]}),
        (
            {"segment_ids": np.int64(IDS) << 32, "kv_segment_ids": np.int64(IDS) << 32},
            {"segment_ids": IDS},
        ),
        ({"sinks": [1, 2, 3, 4]}, {"sinks": jnp.float32([1, 2, 3, 4])}),
        (
            {"dropout_rate": 0.5, "dropout_rng": jax.random.PRNGKey(1)},
            {"dropout_rate": 0.5, "dropout_rng": jax.random.key(1)},
        ),
    ],
)
@on(STAND_IN)
def test_inputs_as_users_pass_them(route, given, clean):
    assert_close(jax_fattn.attention(**CALL, **given), jax_fattn.attention(**CALL, **clean))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.1},
        {"local_window_size": 3},
        {"bias": np.float32(BIAS), "mask": np.tri(16, dtype=bool)},
        {"query_seq_lengths": np.int32([16, 5]), "key_value_seq_lengths": np.int32([7, 16])},
    ],
)
def test_means_the_same_as_jax_nn(options):
    arrays = np.float32(QUERY), np.float32(KEY), np.float32(KEY)
    with jax.numpy_rank_promotion("allow"):
        expected = jax.nn.dot_product_attention(*arrays, **options)
    assert_close(jax_fattn.attention(*arrays, **options), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": np.float32(KEY)}, TypeError, "key is float32.*rotary"),
        ({name: x.astype(int) for name, x in CALL.items()}, TypeError, "query has dtype int"),
        (
            {"key": np.int8(KEY), "value": np.int8(KEY)},
            TypeError,
            "^key has dtype int8.*float8_e4m3fn.*descale, or dequantize it to",
        ),
        ({"value": np.int8(KEY)}, TypeError, "^value has dtype int8"),
        ({"key": KEY.astype(jnp.float8_e4m3fn)}, TypeError, "key and value in one FP8 dtype.$"),
        ({"value": np.float16(KEY)}, TypeError, "value is float16. Cast them to the same one.$"),
        ({"query": None}, TypeError, "query must be an array"),
        (
            {
                "query": QUERY[:, :9].swapaxes(1, 2),
                "key": KEY.swapaxes(1, 2),
                "value": KEY.swapaxes(1, 2),
            },
            ValueError,
            "swapaxes",
        ),
        ({"value": KEY[:, :9]}, ValueError, "key and value may differ only"),
        ({"query": QUERY[..., :4]}, ValueError, "one head size"),
        ({"query": QUERY[:1]}, ValueError, "same batch dimensions"),
        ({"mask": np.float32(BIAS)}, TypeError, "mask must be boolean.*mask != 0"),
        ({"mask": IDS > 0}, ValueError, r"mask has shape \(2, 16\).*\[batch, 1, 1, keys\]"),
        ({"bias": BIAS > 0}, TypeError, "bias must hold real.*mask="),
        ({"query_seq_lengths": [1.0, 2.0]}, TypeError, "query_seq_lengths must hold integers"),
        ({"key_value_seq_lengths": [1, 2, 3]}, ValueError, "key_value_seq_lengths has shape"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size must be an integer"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 10**400}, ValueError, "scale must be finite"),
        ({"scale": -1e39}, ValueError, "scale is -1e.39.*too large for float32.*smaller"),
        ({"logits_soft_cap": 1e39}, ValueError, "logits_soft_cap.*too large for float32.*None"),
        ({"logits_soft_cap": 1e-46}, ValueError, "logits_soft_cap.*too small for float32"),
        (
            {name: x.astype(jnp.float8_e4m3fn) for name, x in CALL.items()}
            | {"descale": (1e39, 1, 1)},
            ValueError,
            "descale is 1e.39.*too large for float32",
        ),
        ({"scale": np.ones(4)}, TypeError, "scale must be a number"),
        ({"implementation": "flash"}, ValueError, "implementation must be one of"),
        ({"causal_alignment": "right"}, ValueError, "causal_alignment must be one of"),
        ({"segment_ids": IDS, "query": QUERY[:, :4]}, ValueError, "segment_ids needs as many"),
        ({"segment_ids": IDS[:, :4]}, ValueError, "segment_ids has shape"),
        ({"kv_segment_ids": IDS}, ValueError, "kv_segment_ids needs segment_ids"),
        (
            {"segment_ids": IDS, "kv_segment_ids": IDS[:, :4]},
            ValueError,
            r"kv_segment_ids has shape \(2, 4\).*\(2, 16\)",
        ),
        ({"segment_ids": IDS, "kv_segment_ids": IDS / 2}, TypeError, "kv_segment_ids must hold"),
        ({"key_ranges": (0, 4)}, TypeError, r"key_ranges must be a list of pairs.*\[\(start"),
        ({"key_ranges": []}, ValueError, "key_ranges takes 1 to 4 pairs"),
        ({"key_ranges": [(0, 1)] * 5}, ValueError, "key_ranges takes 1 to 4.*block_mask"),
        ({"key_ranges": [(0, 1), (0, 0.5)]}, TypeError, r"key_ranges\[1\]\[1\] must hold integers"),
        ({"key_ranges": [(None, 4)]}, TypeError, r"key_ranges\[0\]\[0\]"),
        ({"key_ranges": [(0, IDS[:, :3])]}, ValueError, r"key_ranges\[0\]\[1\] has shape \(2, 3\)"),
        ({"block_mask": np.ones((1, 1))}, TypeError, "block_mask must be boolean.*!= 0"),
        (
            {"block_mask": np.ones((3, 3), bool), "block_size": 4},
            ValueError,
            r"block_mask has shape \(3, 3\).*block_size.*\(2, 4, 4, 4\)",
        ),
        ({"block_mask": True, "block_size": 0}, ValueError, "block_size must be a positive"),
        ({"block_mask": True, "block_size": (1, 2, 3)}, ValueError, "block_size must be"),
        ({"block_mask": True, "block_size": 1.5}, TypeError, "block_size must be an integer"),
        ({"max_segments": 3}, ValueError, "max_segments describes"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap must be positive"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks has shape \(2,\).*\(4,\)"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is needed"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate must be"),
        (
            {"dropout_rate": 0.1, "dropout_rng": 7},
            TypeError,
            "dropout_rng must be one JAX random key",
        ),
        ({"descale": (1, 1, 1)}, ValueError, "descale is for FP8"),
    ],
)
def test_wrong_calls(changes, error, message):
    with pytest.raises(error, match=message):
        jax_fattn.attention(**CALL | changes)


@pytest.mark.parametrize("name", ["is_causal", "logits_soft_cap", "dropout_rate", "block_size"])
def test_static_options_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"{name} must be known while tracing"):
        jax.jit(lambda x: jax_fattn.attention(**CALL, **{name: x}))(1)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (([0, 9, 4],), "cu_seqlens_q must start at 0 and never fall"),
        (([3, 9],), "cu_seqlens_q must start at 0"),
        (([0, 16], [0, 17]), "cu_seqlens_kv ends at 17.*16 keys"),
        (([0, 16], [0, 3, 16]), "same number of sequences"),
        (([[0, 16]],), "cu_seqlens_q must have shape"),
    ],
)
def test_wrong_boundaries(bounds, message):
    with pytest.raises(ValueError, match=message):
        jax_fattn.ragged_attention(QUERY[0], KEY[0], KEY[0], *bounds)


@on(BLOCKWISE, STAND_IN)
def test_factors_at_the_ends_of_float32(route):
    attend = functools.partial(route.attention, **CALL)
    assert_close(attend(logits_soft_cap=np.finfo(np.float32).max), attend())
    assert_close(attend(scale=1e-50), attend(scale=0))


def test_float64_takes_factors_beyond_float32():
    with jax.enable_x64():
        query, key = np.float64(QUERY), np.float64(KEY)
        out = jax_fattn.attention(query * 1e-39, key, key, scale=1e39, logits_soft_cap=1e39)
        assert_close(out, jax_fattn.attention(query, key, key, scale=1))


def test_wrong_parts_to_merge():
    out, residual = jax_fattn.attention(**CALL, return_residual=True)
    with pytest.raises(TypeError, match=r"\(output, residual\) pairs"):
        jax_fattn.merge(out, residual)
    with pytest.raises(ValueError, match="Part 1"):
        jax_fattn.merge((out, residual), (out, residual[:1]))


@pytest.mark.parametrize("case", cases.STRUCTURED_MASKS, ids=str)
@on(STAND_IN)
def test_constant_masks(route, case):
    arrays, data, cotangents = case.inputs()
    step = jax.jit(lambda arrays: case.train(arrays, data, cotangents, "cudnn"))
    case.compare(step, arrays, data, cotangents)
    if "-bias" in case.kernel:
        assert not any("bias" in plan for plan in route.plans())


@on(STAND_IN)
def test_a_constant_window_needs_no_check_on_the_device(route):
    mask = np.tri(16, dtype=bool) & ~np.tri(16, k=-4, dtype=bool)
    text = jax.jit(functools.partial(jax_fattn.attention, mask=mask)).lower(**CALL).as_text()
    assert "left = 3" in text and "stablehlo.case" not in text


@pytest.mark.parametrize("alignment", ["top_left", "bottom_right"])
def test_a_traced_window(alignment):
    options = {"key_value_seq_lengths": [16, 9], "causal_alignment": alignment}
    attend = functools.partial(jax_fattn.attention, **CALL, **options)
    for window in (3, (4, 0), (None, 1)):
        traced = jax.jit(lambda window: attend(local_window_size=window))(window)
        assert_close(traced, attend(local_window_size=window))


def test_a_constant_mask_with_no_queries_or_a_symbolic_number():
    attend = jax.jit(lambda query: jax_fattn.attention(query, KEY, KEY, mask=np.arange(16) < 9))
    assert attend(QUERY[:, :0]).shape == (2, 0, 4, 8)
    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, t, 4, 8"), QUERY.dtype)
    assert_close(jax.export.export(attend)(abstract).call(QUERY), attend(QUERY))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_xla_route_survives_padding_that_overflows(implementation):
    options = {
        "key_value_seq_lengths": [8, 8],
        "logits_soft_cap": 5.0,
        "implementation": implementation,
    }
    train = with_gradients(functools.partial(jax_fattn.attention, **options))
    garbage = np.where(np.arange(16)[:, None, None] < 8, KEY, 3e38).astype(KEY.dtype)
    assert_close(train(QUERY, garbage, garbage), train(QUERY, KEY, KEY))


@pytest.mark.parametrize("case", [*cases.CASES[-3:], cases.FEW_QUERIES[3]], ids=str)
@on(BLOCKWISE, STAND_IN)
def test_strict_dtype_promotion(route, case):
    with jax.numpy_dtype_promotion("strict"):
        case.check(route)
