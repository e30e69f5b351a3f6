"""The table of cuDNN's limits, through `explain`, for hardware that is only named."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn import _custom_call, _native
from jax_fattn._explain import explain_on
from jax_fattn._facts import Facts
from jax_fattn._hardware import ANY_GPU, Hardware
from jax_fattn._limits import RULES
from jax_fattn._routing import review
from tests import stand_in
from tests.helpers import ROOT, normal, run_python
from tests.problems import Case
from tests.routes import gpu_route

BF16, FP8 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float8_e4m3fn)
FORWARD = Facts(BF16, q_len=256, kv_len=256, qk_dim=64, v_dim=64)
BACKWARD = {"backward": True}

# A rule, the architecture and cuDNN, a call that meets it, and what changes (None: it is refused).
ROWS = [
    ("old GPU", 75, (9, 19, 0), {}, None),
    ("old cuDNN", 90, (9, 10, 1), {}, None),
    ("bad cuDNN", 90, (9, 14, 0), {}, None),
    ("dtype", 90, (9, 19, 0), {"dtype": jnp.dtype("float32")}, None),
    ("FP8 options", 90, (9, 19, 0), {"dtype": FP8, "left": 9}, {"dtype": BF16}),
    ("FP8 length", 90, (9, 27, 0), {"dtype": FP8, "kv_len": 8193}, {"dtype": BF16}),
    ("FP8 GPU", 89, (9, 19, 0), {"dtype": FP8}, {"dtype": BF16}),
    ("FP8 split keys", 100, (9, 25, 0), {"dtype": FP8}, {"dtype": BF16}),
    ("float32 bias", 100, (9, 28, 0), {"bias_dtype": jnp.dtype("float32")}, None),
    ("negative window", 90, (9, 19, 0), {"right": -1}, None),
    ("shared dropout", 90, (9, 19, 0), {"shared_dropout": True}, None),
    (
        "reproducible Blackwell",
        100,
        (9, 27, 0),
        BACKWARD | {"reproducible": True, "dropout": True},
        None,
    ),
    ("reproducible Blackwell cuDNN", 100, (9, 17, 0), BACKWARD | {"reproducible": True}, None),
    ("small GPU soft cap", 86, (9, 27, 0), BACKWARD | {"soft_cap": True}, None),
    ("segment ids", 100, (9, 27, 0), BACKWARD | {"segment_ids": True}, None),
    (
        "soft cap and dbias",
        90,
        (9, 19, 0),
        {"soft_cap": True, "dbias": True},
        {"separate_dbias": True},
    ),
    ("page size", 90, (9, 19, 0), {"page_size": 48}, {"page_size": 16}),
    ("paged head size", 90, (9, 19, 0), {"page_size": 16, "v_dim": 20}, None),
    ("ragged GPU", 120, (9, 27, 0), {"ragged": True}, None),
    ("ragged cuDNN", 90, (9, 17, 0), {"ragged": True}, None),
    ("head size multiple", 90, (9, 19, 0), {"qk_dim": 20}, {"qk_dim": 24}),
    (
        "key mask beside a bias",
        90,
        (9, 19, 0),
        {"key_mask": True, "bias_dtype": BF16, "qk_dim": 32},
        {"qk_dim": 40},
    ),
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
    (
        "Blackwell ragged head size 256",
        100,
        (9, 24, 0),
        BACKWARD | {"qk_dim": 256, "ragged": True},
        None,
    ),
    (
        "Blackwell head size 256 options",
        100,
        (9, 27, 0),
        BACKWARD | {"qk_dim": 256, "dbias": True},
        None,
    ),
    ("backward head size", 90, (9, 19, 0), BACKWARD | {"v_dim": 512}, None),
    ("small GPU backward head size", 80, (9, 19, 0), BACKWARD | {"qk_dim": 192}, None),
    ("forward head size", 90, (9, 19, 0), {"qk_dim": 640}, None),
    ("one query, one key", 90, (9, 19, 0), BACKWARD | {"q_len": 1, "kv_len": 1}, {"q_len": 2}),
    ("one query planner crash", 90, (9, 26, 0), {"q_len": 1}, {"q_len": 2}),
    ("one query backward planner crash", 90, (9, 27, 0), BACKWARD | {"q_len": 1}, {"q_len": 2}),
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
        assert dict(verdict.refusals)[name].count(". ") >= 1  # A reason, and then a remedy.
    else:
        assert name in dict(verdict.rewrites) and not verdict.refusals
        assert {field: getattr(verdict.facts, field) for field in changes} == changes


@pytest.mark.parametrize("arch", [80, 90, 100, 103, 120, 130])
@pytest.mark.parametrize("cudnn", [(9, 12, 0), (9, 27, 0), (9, 99, 0)])
def test_an_ordinary_call_is_left_alone(arch, cudnn):
    facts = dataclasses.replace(FORWARD, backward=True, right=0, group=4)
    assert review(facts, Hardware("a GPU", arch, cudnn)) == (facts, (), ())


def test_an_unknown_gpu_gets_every_workaround_and_no_assumption():
    facts = dataclasses.replace(FORWARD, backward=True, kv_len=704, v_dim=256)
    rewritten = review(facts, ANY_GPU).facts
    assert (rewritten.qk_dim, rewritten.padding_mask, rewritten.trusts_padding) == (
        256,
        True,
        False,
    )


def abstract(size=64, dtype=BF16, tokens=256, rows=2):
    x = jax.ShapeDtypeStruct((rows, tokens, 4, size), dtype)
    return {"query": x, "key": x, "value": x}


def test_explain_without_a_gpu():
    explanation = jax_fattn.explain(*abstract().values(), is_causal=True)
    assert (explanation.implementation, explanation.reasons) == (
        "xla",
        ("cuDNN needs a CUDA device.",),
    )
    with pytest.raises(jax_fattn.UnsupportedError, match="needs a CUDA device"):
        jax_fattn.attention(*normal(*[(4, 1, 8)] * 3), implementation="cudnn")
    with pytest.raises(ValueError, match="mask has shape"):
        jax_fattn.explain(**abstract(), mask=jax.ShapeDtypeStruct((3,), bool))


def test_explain_tells_the_directions_apart():
    text = str(explain_on(stand_in.H100, abstract(size=512)))
    assert "forward: cudnn, backward: xla" in text and "up to 256, and these are 512" in text


def packed(rows):
    """Such rows have 64 spans each, and the kernel's queue takes 65,536."""
    ids = jax.ShapeDtypeStruct((rows, 128), jnp.int32)
    return abstract(tokens=128, rows=rows) | {"segment_ids": ids}


@pytest.mark.parametrize(
    ("hardware", "changes", "engine"),
    [
        (stand_in.H100, {}, "hopper"),
        (stand_in.H100, {"segment_ids": jax.ShapeDtypeStruct((2, 16384), jnp.int32)}, "hopper"),
        (stand_in.H100, {"implementation": "cudnn"}, "cudnn"),
        (stand_in.H100, {"logits_soft_cap": 30.0}, "cudnn"),
        (stand_in.H100, abstract(tokens=128), "cudnn"),
        (stand_in.H100, {"key_value_seq_lengths": [9, 9000]}, "hopper"),
        (stand_in.H100, packed(rows=512), "hopper"),
        (stand_in.H100, packed(rows=1024), "hopper"),
        (stand_in.H100, packed(rows=1025), "cudnn"),
        (Hardware("B200", 100, (9, 27, 0)), {}, "cudnn"),
    ],
)
def test_explain_names_the_backward_engine(hardware, changes, engine):
    assert explain_on(hardware, abstract(tokens=16384) | changes).backward_implementation == engine


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        (
            Hardware("A100", 80, (9, 19, 0)),
            r"A100 \(sm80\) with cuDNN 9.19.0.*up to 128.*192.*smaller",
        ),
        (Hardware("H100", 90, (9, 19, 0), has_nvrtc=False), "pip install nvidia-cuda-nvrtc"),
        (Hardware("H100", 90, (9, 8, 0)), "older than 9.12.*pip install -U"),
        (Hardware("H100", 90, (9, 14, 0)), "9.14.0 is known.*pip install -U"),
    ],
)
def test_errors_and_warnings_name_the_limit_the_gpu_and_the_remedy(hardware, message):
    (x,) = normal((1, 8, 1, 192))

    def gradient(implementation):
        return jax.grad(
            lambda x: jax_fattn.attention(x, x, x, implementation=implementation).sum()
        )(x)

    with stand_in.active(hardware):
        with pytest.raises(jax_fattn.UnsupportedError, match=message):
            gradient("cudnn")
        with pytest.warns(jax_fattn.FallbackWarning, match=message):
            assert np.isfinite(np.float32(gradient(None))).all()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_on_a_b200_only_ids_out_of_order_leave_the_fused_backward(is_shuffled):
    case = Case(
        "B200", ids=np.tile(np.arange(128) % 3 if is_shuffled else np.arange(128) // 50, (2, 1))
    )
    with stand_in.active(Hardware("B200", 100, (9, 27, 0))):
        inputs = case.inputs()
        case.compare(jax.jit(lambda arrays: case.train(arrays, *inputs[1:], None)), *inputs)
        assert any("backward" in plan for plan in stand_in.plans()) != is_shuffled


def test_a_build_for_a_newer_jaxlib_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "ffi_version", lambda: (0, 999))
    with pytest.raises(ImportError, match="built for a newer jaxlib"):
        _custom_call.register_targets()


def test_the_self_check_without_a_gpu():
    assert "OK:" in run_python("-m", "jax_fattn", JAX_PLATFORMS="cpu")


@pytest.mark.gpu
def test_the_self_check_on_a_gpu():
    printed = run_python("-m", "jax_fattn")
    assert all(word in printed for word in ("plan: backward", "libcudnn.so", "libnvrtc.so", "OK:"))


TABLE = re.findall(
    r"^\| (.+) \| `(.+)` \| (\w+) \| (\w+) \|$", (ROOT / "docs/fused.md").read_text(), re.M
)
each_row = pytest.mark.parametrize(
    ("code", "routes"), [(r[1], r[2:]) for r in TABLE], ids=[r[0] for r in TABLE]
)


def documented_call(code):
    options = eval(f"dict({code})", {"np": np, "jax": jax})
    (size, v_size), dtype = options.pop("sizes", (64, 64)), jnp.dtype(options.pop("dtype", BF16))
    arrays = normal(*[(2, 256, 4, n) for n in (size, size, v_size)], dtype=dtype)
    return dict(zip(("query", "key", "value"), arrays, strict=True)) | options


@each_row
def test_the_manual_agrees_with_explain(code, routes):
    found = explain_on(stand_in.H100, documented_call(code))
    assert (found.implementation, found.backward_implementation or "none") == routes


@each_row
@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
@gpu_route
def test_the_manual_agrees_with_the_gpu(route, code, routes):
    call = documented_call(code)
    if routes[1] == "none":
        result = jax_fattn.attention(**call)
    else:
        trained = {name: call[name] for name in ("query", "bias") if name in call}
        result = jax.jit(jax.grad(lambda x: jax_fattn.attention(**call | x).sum()))(trained)[
            "query"
        ]
    assert np.isfinite(np.float32(result)).all()
    route.assert_ran(
        *(d for d, r in zip(("forward", "backward"), routes, strict=True) if r == "cudnn")
    )


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((16, 4, 8192), {}, "heads of one token", "one head for each group"),
        ((16, 64, 8192), {}, "one head for each group", "one head for each group"),
        ((16, 4, 8192), {"logits_soft_cap": 9.0}, "one head for each group", "each group"),
        ((1, 4, 8192), NEWEST, "heads of one token", None),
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
    arguments = {"query": query, "key": key, "value": key, **options}
    texts = [x for x in explain_on(stand_in.H100, arguments).rewrites if "packed" in x]
    expected = [how for how in (forward, backward) if how]
    assert bool(texts) == bool(expected)
    assert all(any(how in text for text in texts) for how in expected)
    assert "packed" not in str(explain_on(Hardware("B200", 100, (9, 27, 0)), arguments))


@pytest.mark.parametrize(("rows", "branches"), [(256, 1), (2048, 2)])
def test_our_own_backward_takes_ids_unless_their_spans_are_too_many_to_sort(rows, branches):
    x = jax.ShapeDtypeStruct((rows, 128, 2, 64), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((rows, 128), jnp.int32)
    train = jax.grad(lambda x, ids: jax_fattn.attention(x, x, x, segment_ids=ids).sum())
    with stand_in.active():
        text = jax.jit(train).lower(x, ids).as_text()
    assert text.count("stablehlo.case") == branches  # The forward always has one.
