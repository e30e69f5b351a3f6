"""`explain` names the argument that avoids a slow route, and is quiet about a fast one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
from jax_fattn import explain, explain_calls
from tests.support.helpers import abstract, mesh_of

X = abstract()
IDS = jax.ShapeDtypeStruct((2, 256), jnp.int32)
MASK = jax.ShapeDtypeStruct((2, 1, 256, 256), bool)
MANY_QUERIES = abstract(tokens=512)["query"]
CAUSAL = {"is_causal": True}
FP8 = jax.ShapeDtypeStruct(X["key"].shape, jnp.float8_e4m3fn)


@pytest.mark.parametrize(
    ("device", "slow", "words", "fast"),
    [
        ("H100", abstract(dtype=jnp.float32), "Cast query, key and value to bfloat16", {}),
        ("H100", {"implementation": "xla"}, "Leave implementation out", {}),
        ("H100", {"implementation": "cudnn", "mask": MASK}, "Leave implementation", {"mask": MASK}),
        (
            "H100",
            {"implementation": "cudnn", "segment_ids": IDS},
            "Leave implementation out",
            {"segment_ids": IDS},
        ),
        ("B200", {"mask": MASK}, "a mask, unless it finds causality", CAUSAL),
        ("B200", {"mask": np.arange(256) % 3 > 0}, "a mask", {"mask": np.tri(256) > 0}),
        ("B200", {"bias": np.ones((256, 256), jnp.bfloat16)}, "a bias. If is_causal", CAUSAL),
        ("B200", {"key_ranges": [(0, IDS)]}, "key_ranges. If is_causal", CAUSAL),
        (
            "B200",
            {"local_window_size": (jax.ShapeDtypeStruct((), jnp.int32), 0)},
            "a static local_window_size",
            {"local_window_size": (9, 0)},
        ),
        (
            "B200",
            dict.fromkeys(X, FP8) | {"segment_ids": IDS, "reproducible": True},
            "beside reproducible=True",
            {"segment_ids": IDS},
        ),
        (
            "H100",
            {"key": FP8, "value": FP8, "query": MANY_QUERIES, "mask": np.arange(256) % 3 > 0},
            "Pass lengths",
            {"key": FP8, "value": FP8, "query": MANY_QUERIES},
        ),
        ("A100", {"implementation": "cudnn", "mask": MASK}, "Leave implementation", {"mask": MASK}),
        (
            "B200",
            {"implementation": "cudnn", "return_max_logits": True},
            "Leave implementation",
            {},
        ),
        ("B200", {"implementation": "cudnn", "key": FP8, "value": FP8}, "Leave implementation", {}),
    ],
)
def test_advice_names_an_argument_and_ends_once_it_is_taken(device, slow, words, fast):
    found = explain(**X | slow, device=device)
    (advice,) = found.advice
    assert words in advice and f"advice: {advice}" in str(found)
    assert explain(**X | fast, device=device).advice == ()


def test_no_advice_without_a_gpu_or_beside_the_reason_for_a_fallback():
    assert explain(**abstract(dtype=jnp.float32), implementation="xla").advice == ()
    found = explain(**abstract(dtype=jnp.float32, size=320), device="H100")
    assert found.advice == () and "Cast query" in found.reasons[0]


def test_the_highest_precision():
    with jax.default_matmul_precision("highest"):
        assert (
            'precision "default"' in explain(**abstract(dtype="float32"), device="H100").advice[1]
        )


@pytest.mark.parametrize("option", [{"reproducible": True}, {"value_head_size": 64}], ids=str)
def test_paged_calls_are_slow_on_cudnn_only(option):
    def decode(query, pool, **engine):
        values = None if "value_head_size" in option else pool
        table = np.arange(8).reshape(2, 4)
        return jax_fattn.paged_attention(query, pool, values, table, [50, 9], **option, **engine)

    shapes = abstract(tokens=1)["query"], abstract(rows=8, tokens=16)["key"]
    (ours,) = explain_calls(decode, *shapes, device="B200")
    (theirs,) = explain_calls(
        functools.partial(decode, implementation="cudnn"), *shapes, device="B200"
    )
    assert ours.advice == () and "Leave implementation out" in theirs.advice[0]


@pytest.mark.parametrize(
    ("device", "strategy", "is_packed", "remedy"),
    [
        ("H100", "ring", True, 'strategy="all_gather"'),
        ("H100", "all_gather", True, None),
        ("B200", "all_gather", True, 'strategy="all_to_all"'),
        ("B200", "all_gather", False, None),
        ("B200", "ring", False, None),
        ("B200", "ring", True, 'strategy="all_to_all"'),
        ("A100", "ring", True, 'strategy="all_gather"'),
        ("A100", "all_gather", True, None),
        ("B200", "all_to_all", True, None),
    ],
)
def test_context_parallelism(device, strategy, is_packed, remedy):
    tokens = P(None, "x")

    @functools.partial(jax.shard_map, mesh=mesh_of(), in_specs=tokens, out_specs=tokens)
    def attend(x, ids):
        options = {"strategy": strategy, "segment_ids": ids if is_packed else None}
        return jax_fattn.context_parallel_attention(x, x, x, axis_name="x", **CAUSAL, **options)

    (found,) = explain_calls(attend, X["query"], IDS, device=device)
    assert [remedy in x for x in found.advice] == [True] if remedy else found.advice == ()


def test_a_reason_has_a_remedy_that_the_caller_can_take():
    for device in ("H100", "A100"):
        reason, *_ = explain(**abstract(dtype=jnp.float32, size=320), device=device).reasons
        assert "our own kernels, in float32 it takes head sizes up to 256" in reason
