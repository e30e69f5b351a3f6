"""The table of cuDNN's limits, for hardware that is only named."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.cudnn.facts import Facts
from jax_fattn._engines.cudnn.limits import RULES
from jax_fattn._engines.cudnn.review import review
from jax_fattn._ffi.hardware import ANY_GPU, Hardware
from tests.support import stand_in
from tests.support.helpers import assert_close, normal
from tests.support.problems import Case

BF16 = jnp.dtype(jnp.bfloat16)
FORWARD = Facts(BF16, q_len=256, kv_len=256, qk_dim=64, v_dim=64)
BACKWARD = {"backward": True}
TRAINED_BIAS = BACKWARD | {"bias_dtype": BF16, "dbias": True}
WIDE = BACKWARD | {"qk_dim": 256, "v_dim": 256}

# A rule, the architecture and cuDNN, a call that meets it, and what changes (None: it is refused).
ROWS = [
    ("old GPU", 75, (9, 19, 0), {}, None),
    ("old cuDNN", 90, (9, 10, 1), {}, None),
    ("bad cuDNN", 90, (9, 14, 0), {}, None),
    ("sm120 cuDNN", 120, (9, 18, 0), {}, None),
    ("sm107 cuDNN", 107, (9, 24, 0), {}, None),
    ("dtype", 90, (9, 19, 0), {"dtype": jnp.dtype("float32")}, None),
    ("float32 bias", 100, (9, 28, 0), {"bias_dtype": jnp.dtype("float32")}, None),
    ("negative window", 90, (9, 19, 0), {"right": -1}, None),
    ("shared dropout", 90, (9, 19, 0), {"shared_dropout": True}, None),
    ("dropout cuDNN", 90, (9, 13, 1), {"dropout": True}, None),
    ("Blackwell dropout and bias", 103, (9, 29, 0), TRAINED_BIAS | {"dropout": True}, None),
    (
        "reproducible Blackwell",
        100,
        (9, 27, 0),
        BACKWARD | {"reproducible": True, "dropout": True},
        None,
    ),
    ("reproducible Blackwell cuDNN", 100, (9, 17, 0), BACKWARD | {"reproducible": True}, None),
    ("reproducible sm120", 120, (9, 29, 0), BACKWARD | {"reproducible": True}, None),
    ("small GPU soft cap", 86, (9, 27, 0), BACKWARD | {"soft_cap": True}, None),
    ("segment ids", 100, (9, 27, 0), BACKWARD | {"segment_ids": True}, None),
    ("score modifier cuDNN", 90, (9, 15, 0), BACKWARD | {"soft_cap": True, "kv_len": 200}, None),
    (
        "soft cap and dbias",
        90,
        (9, 19, 0),
        {"soft_cap": True, "dbias": True},
        {"separate_dbias": True},
    ),
    ("page size", 90, (9, 19, 0), {"page_size": 48}, {"page_size": 16}),
    ("short table", 90, (9, 19, 0), {"page_size": 16, "kv_len": 144}, {"kv_len": 256}),
    ("paged head size", 90, (9, 19, 0), {"page_size": 16, "v_dim": 20}, None),
    ("ragged GPU", 120, (9, 27, 0), {"ragged": True}, None),
    ("ragged cuDNN", 90, (9, 17, 0), {"ragged": True}, None),
    ("head size multiple", 90, (9, 19, 0), {"qk_dim": 20}, {"qk_dim": 24}),
    (
        "ragged head size multiple",
        90,
        (9, 19, 0),
        BACKWARD | {"ragged": True, "v_dim": 72},
        {"v_dim": 80},
    ),
    (
        "ragged 256/128",
        90,
        (9, 19, 0),
        BACKWARD | {"ragged": True, "qk_dim": 256, "v_dim": 128},
        {"v_dim": 256},
    ),
    ("Hopper head pairs", 90, (9, 18, 1), BACKWARD | {"qk_dim": 256, "v_dim": 128}, {"v_dim": 256}),
    ("wide value", 100, (9, 27, 0), {"v_dim": 256}, {"qk_dim": 256}),
    (
        "Blackwell stored logits",
        100,
        (9, 27, 0),
        BACKWARD | {"dbias": True, "qk_dim": 72},
        {"qk_dim": 128},
    ),
    (
        "Blackwell head pairs",
        100,
        (9, 19, 0),
        BACKWARD | {"qk_dim": 160},
        {"qk_dim": 192, "v_dim": 128},
    ),
    ("Blackwell head size 256", 100, (9, 22, 0), BACKWARD | {"qk_dim": 256}, None),
    ("sm107 head size 256", 107, (9, 25, 0), WIDE, None),
    (
        "Blackwell ragged head size 256",
        100,
        (9, 24, 0),
        BACKWARD | {"qk_dim": 256, "ragged": True},
        None,
    ),
    ("Blackwell head size 256 dropout", 100, (9, 27, 0), WIDE | {"dropout": True}, None),
    ("Blackwell head size 256 masks", 100, (9, 29, 0), WIDE | {"bias_dtype": BF16}, None),
    ("Blackwell dbias head size", 100, (9, 29, 0), TRAINED_BIAS | {"qk_dim": 160}, None),
    ("backward head size", 90, (9, 19, 0), BACKWARD | {"v_dim": 512}, None),
    ("small GPU backward head size", 80, (9, 19, 0), BACKWARD | {"qk_dim": 192}, None),
    ("forward head size", 90, (9, 19, 0), {"qk_dim": 640}, None),
    ("one query, one key", 90, (9, 19, 0), BACKWARD | {"q_len": 1, "kv_len": 1}, {"q_len": 2}),
    ("one query planner crash", 90, (9, 26, 0), {"q_len": 1}, {"q_len": 2}),
    ("one query backward planner crash", 90, (9, 27, 0), BACKWARD | {"q_len": 1}, {"q_len": 2}),
    ("Blackwell one query planner crash", 100, (9, 12, 0), BACKWARD | {"q_len": 1}, {"q_len": 2}),
    ("Blackwell decoding", 100, (9, 19, 0), {"q_len": 1}, {"q_len": 2}),
    ("one ragged query", 90, (9, 19, 0), {"q_len": 1, "ragged": True}, {"q_len": 2}),
    ("one paged query", 100, (9, 28, 1), {"q_len": 1, "page_size": 16, "group": 32}, {"q_len": 2}),
    ("partial tiles", 90, (9, 19, 0), BACKWARD | {"kv_len": 704}, {"padding_mask": True}),
    ("band with more queries", 90, (9, 19, 0), {"q_len": 512, "left": 9}, {"padding_mask": True}),
    ("written padding", 90, (9, 19, 0), {"padding_mask": True}, {"trusts_padding": True}),
    (
        "ragged offsets",
        90,
        (9, 27, 0),
        BACKWARD | {"ragged": True, "q_len": 2**19, "q_heads": 96, "group": 96},
        {"head_parts": 2, "group": 48},
    ),
    (
        "group workspace",
        90,
        (9, 19, 0),
        BACKWARD | {"dbias": True, "q_len": 8192, "kv_len": 8192, "group": 8},
        {"group": 2},
    ),
]


NEWEST = {"is_causal": True, "causal_alignment": "bottom_right"}


def test_every_rule_has_a_row():
    assert [row[0] for row in ROWS] == [rule.name for rule in RULES]


@pytest.mark.parametrize(
    ("name", "arch", "cudnn", "call", "changes"), ROWS, ids=[row[0] for row in ROWS]
)
def test_rule(name, arch, cudnn, call, changes):
    hardware = Hardware("a GPU", arch, cudnn)
    verdict = review(dataclasses.replace(FORWARD, **call), hardware)
    if changes is None:
        reason, remedy = dict(verdict.refusals)[name].split(". ", 1)
        assert len(reason.split()) > 2 and "{" not in reason
        assert re.match(r"(Use|Upgrade|Cast|Pass|Give|Drop|Train|Pad) .+", remedy)
    else:
        assert name in dict(verdict.rewrites) and not verdict.refusals
        assert {field: getattr(verdict.facts, field) for field in changes} == changes


@pytest.mark.parametrize("arch", [80, 90, 100, 103, 120, 130])
@pytest.mark.parametrize("cudnn", [(9, 12, 0), (9, 29, 0), (9, 99, 0)])
def test_an_ordinary_call_is_left_alone(arch, cudnn):
    cudnn = max(cudnn, (9, 18, 1)) if arch == 120 else cudnn
    facts = dataclasses.replace(FORWARD, backward=True, right=0, group=4)
    assert review(facts, Hardware("a GPU", arch, cudnn)) == (facts, (), ())


@pytest.mark.parametrize("arch", [90, 100, 103, 110, 120])
def test_a_query_is_added_just_where_decoding_is_wrong(arch):
    wrong = [(9, 19, 0), (9, 23, 2), (9, 24, 0), (9, 25, 0)]
    facts = dataclasses.replace(FORWARD, q_len=1)
    added = [
        cudnn
        for cudnn in [(9, 18, 1), *wrong, (9, 24, 1), (9, 25, 1), (9, 29, 0)]
        if review(facts, Hardware("a GPU", arch, cudnn)).facts.q_len == 2
    ]
    assert added == (wrong if arch in (100, 103, 110) else [])


@pytest.mark.parametrize("is_paged", [False, True])
def test_decoding_with_an_added_query_is_right(is_paged):
    query, key, value = normal((2, 1, 4, 16), (2, 32, 2, 16), (2, 32, 2, 16))
    lengths = np.array([32, 5])

    def decode(implementation):
        options = {"local_window_size": (9, 0), "implementation": implementation}
        if is_paged:
            table = np.array([[0], [1]])
            return jax_fattn.paged_attention(query, key, value, table, lengths, **options)
        options |= NEWEST | {"key_value_seq_lengths": lengths}
        return jax_fattn.attention(query, key, value, **options)

    with stand_in.active(Hardware("B200", 100, (9, 19, 0))):
        assert_close(decode("cudnn"), decode("xla"))
        assert [" queries=2 " in plan for plan in stand_in.plans()] == [True]


@pytest.mark.parametrize(
    ("call", "is_fused"),
    [
        ({}, True),
        ({"right": 0}, True),
        ({"left": 9, "right": 0, "bottom_right": True, "padding_mask": True}, True),
        ({"right": 0, "soft_cap": True}, True),
        ({"left": 9}, False),
        ({"left": 9, "right": 9}, False),
        ({"right": 9}, False),
        ({"mask": True}, False),
    ],
)
def test_a_b200_trains_head_size_256_with_causal_bands_only(call, is_fused):
    facts = dataclasses.replace(FORWARD, **WIDE, **call)
    assert (not review(facts, Hardware("B200", 100, (9, 29, 0))).refusals) == is_fused


@pytest.mark.parametrize(
    "call",
    [
        {"bias_dtype": jnp.dtype("float32")},
        BACKWARD | {"ragged": True, "reproducible": True, "dropout": True},
        WIDE | TRAINED_BIAS,
    ],
)
def test_an_unknown_gpu_is_not_refused_for_the_faults_of_others(call):
    assert not review(dataclasses.replace(FORWARD, **call), ANY_GPU).refusals


def test_a_b300_can_be_named():
    (x,) = normal((1, 8, 1, 64))
    assert jax_fattn.explain(x, x, x, device="B300").device == "B300 (sm103) with cuDNN 9.29.0"


def test_an_unknown_gpu_gets_every_workaround_and_no_assumption():
    facts = dataclasses.replace(FORWARD, backward=True, kv_len=704, v_dim=256)
    rewritten = review(facts, ANY_GPU).facts
    assert (rewritten.qk_dim, rewritten.padding_mask, rewritten.trusts_padding) == (
        256,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        (
            Hardware("A100", 80, (9, 19, 0)),
            r"A100 \(sm80\) with cuDNN 9.19.0.*up to 128.*192.*smaller",
        ),
        (Hardware("B200", 100, (9, 8, 0)), "older than 9.12.*pip install -U"),
        (Hardware("B200", 100, (9, 14, 0)), "9.14.0 is known.*pip install -U"),
    ],
)
def test_errors_name_the_limit_the_gpu_and_the_remedy(hardware, message):
    x, bias = normal((1, 8, 1, 128 if hardware.arch == 100 else 192), (8, 8))

    def gradient(implementation):
        return jax.grad(
            lambda x: jax_fattn.attention(x, x, x, bias, implementation=implementation).sum()
        )(x)

    with stand_in.active(hardware):
        with pytest.raises(jax_fattn.UnsupportedError, match=message):
            gradient("cudnn")
        assert_close(gradient(None), gradient("xla"))
        assert len(stand_in.own_calls()) == 2


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_on_a_b200_only_ids_out_of_order_leave_the_fused_backward(is_shuffled):
    case = Case(
        "B200", ids=np.tile(np.arange(128) % 3 if is_shuffled else np.arange(128) // 50, (2, 1))
    )
    with stand_in.active(Hardware("B200", 100, (9, 27, 0))):
        inputs = case.inputs()
        case.compare(jax.jit(lambda arrays: case.train(arrays, *inputs[1:], None)), *inputs)
        backwards = [plan for plan in stand_in.plans() if "backward" in plan]
        assert all("ragged" in plan for plan in backwards) and bool(backwards) != is_shuffled


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((16, 4, 8192), {}, "the heads of one token", "one head for each group"),
        ((16, 64, 8192), {}, "one head for each group", "one head for each group"),
        (
            (16, 4, 8192),
            {"logits_soft_cap": 9.0},
            "one head for each group",
            "one head for each group",
        ),
        ((1, 4, 8192), NEWEST, "the heads of one token", None),
        ((1, 4, 2048), NEWEST, None, None),
        ((16, 4, 8192), {"is_causal": True}, None, None),
        ((16, 4, 8192), {"local_window_size": (100, 0), **NEWEST}, None, None),
        ((16, 4, 256), {}, None, "one head for each group"),
        ((2, 4096, 4096), {}, None, None),
    ],
)
def test_explain_says_how_few_queries_are_packed(shape, options, forward, backward):
    rows, queries, keys = shape
    query = jax.ShapeDtypeStruct((rows, queries, 32, 128), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((rows, keys, 8, 128), jnp.bfloat16)
    for device, expected in (("H100", [forward, backward]), ("B200", [])):
        call = {"device": device, "implementation": "cudnn", **options}
        rewrites = jax_fattn.explain(query, key, key, **call).rewrites
        found = [text.split("packed as ")[1] for text in rewrites if "packed as" in text]
        assert found == list(dict.fromkeys(filter(None, expected)))
