"""Whoever does as `explain` says gets a faster route, and no less exact a result."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import abstract

IDS = jax.ShapeDtypeStruct((2, 256), jnp.int32)
DENSE = ("bias", "mask", "key_ranges", "block_mask", "local_window_size", "kv_segment_ids")
ARRAYS = ("query", "key", "value")
OPTIONS = {
    "plain": {},
    "packed": {"segment_ids": IDS},
    "packed and reproducible": {"segment_ids": IDS, "reproducible": True},
    "packed with ALiBi": {"segment_ids": IDS, "alibi_slopes": np.ones(4)},
    "mask": {"mask": jax.ShapeDtypeStruct((2, 1, 256, 256), bool)},
    "reproducible mask": {"mask": jax.ShapeDtypeStruct((256, 256), bool), "reproducible": True},
    "ranges": {"key_ranges": [(0, IDS)]},
    "forget gate": {"bias": jax.ShapeDtypeStruct((2, 4, 1, 256), jnp.float32)},
    "cap": {"logits_soft_cap": 30.0},
    "greatest logit": {"return_max_logits": True},
    "negative window": {"local_window_size": (9, -2)},
    "named": {"implementation": "cudnn", "segment_ids": IDS},
}
INPUTS = {
    "bfloat16": abstract(),
    "float32": abstract(dtype=jnp.float32),
    "FP8": abstract(dtype=jnp.float8_e4m3fn),
    "FP8 cache": abstract(dtype=jnp.float8_e4m3fn) | {"query": abstract()["query"]},
}


def without(call, *names):
    return {name: x for name, x in call.items() if name not in names}


def cast(call, dtype):
    return call | {name: call[name].update(dtype=dtype) for name in ARRAYS}


def plain(call):
    return without(call, *DENSE)


def as_mask(call, name):
    return without(call, name) | OPTIONS["mask"]


# What each remedy has its reader do. One may offer several ways.
STEPS = {
    "Cast query, key and value to bfloat16": lambda x: cast(x, jnp.bfloat16),
    "Keep key and value in the query's dtype": lambda x: cast(x, x["query"].dtype),
    "Leave implementation out": lambda x: without(x, "implementation"),
    "Pass lengths in place of a mask": lambda x: plain(x) | {"key_value_seq_lengths": [9, 9]},
    "If is_causal": lambda x: plain(x) | {"is_causal": True},
    "a static local_window_size": lambda x: plain(x) | {"local_window_size": (9, 0)},
    ", segment_ids or lengths can": lambda x: plain(x) | {"segment_ids": IDS},
    "a row of its own": lambda x: without(x, "segment_ids") | {"key_value_seq_lengths": [9, 9]},
    "beside reproducible=True": lambda x: without(x, "reproducible"),
    "beside alibi_slopes": lambda x: without(x, "alibi_slopes"),
    "Pass them as a mask": lambda x: as_mask(x, "segment_ids"),
}


def explain(call, device):
    return jax_fattn.explain(**call, device=device)


def fused(found):
    engines = {"forward": found.forward_engine, "backward": found.backward_engine}
    return {direction for direction, x in engines.items() if x not in ("xla", None)}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("device", ["H100", "A100", "B200", "sm120"])
def test_each_remedy_ends_its_complaint_and_leaves_no_more_to_xla(device, inputs):
    followed = 0
    for name, options in OPTIONS.items():
        found = explain(call := INPUTS[inputs] | options, device)
        for text in found.advice + found.reasons:
            steps = [step for words, step in STEPS.items() if words in text]
            assert steps, f"{name}: nobody follows {text!r}"
            for after in (explain(step(call), device) for step in steps):
                followed += 1
                assert text not in after.advice + after.reasons, (name, text)
                assert fused(after) >= fused(found), (name, text, str(after))
    assert followed


def test_no_remedy_narrows_a_bias():
    """A forget gate's is a long sum, and 40% of the output would be wrong in bfloat16."""
    terms = OPTIONS["forget gate"], {"alibi_slopes": np.ones(4)}
    for device, options in itertools.product(["A100", "B200", "B300", "sm107", "sm120"], terms):
        found = jax_fattn.explain(**abstract(), **options, device=device)
        assert not re.search(r"[Cc]ast bias|bias in the dtype", str(found))


def test_a_packed_float32_call_is_told_to_narrow():
    call = INPUTS["float32"] | OPTIONS["packed"]
    assert all("to bfloat16" in explain(call, x).advice[0] for x in ("A100", "H100", "B200"))
