"""The table of problems that every route must get right. A new option adds rows here."""

import dataclasses
import itertools
import random

import jax.numpy as jnp
import numpy as np

from tests.support.problems import Case, packing

ODD = (113, 203)
TALL = (203, 113)
GQA = (4, 2)

PLAIN = [
    Case("plain", kernel="-lengths"),
    Case("float16", dtype=jnp.float16, lengths=ODD),
    Case("no batch", batch=(), lengths=ODD, causal=True, kv_lengths=150),
    Case(
        "three batch dims",
        batch=(2, 1, 3),
        lengths=(40, 56),
        q_lengths=[[[40, 1, 17]], [[9, 33, 0]]],
    ),
    Case("more queries", lengths=TALL),
    Case("grouped heads", heads=(6, 2), lengths=(256, 256), causal=True, sizes=(128, 128)),
    Case("one key head", heads=(4, 1), lengths=ODD),
    Case("narrow value", sizes=(192, 128), causal=True, kernel="head_size=192/128"),
    Case("wide value", sizes=(64, 128), lengths=ODD, kernel="head_size=64/128"),
    Case("head size 256", sizes=(256, 256), heads=GQA, causal=True, lengths=(192, 192)),
    Case("head size 72", sizes=(72, 72), lengths=ODD),
    Case("odd head sizes", sizes=(20, 7), lengths=ODD, kernel="head_size=24/8"),
    Case("scale", scale=0.3),
    Case("negative scale", scale=-0.2, causal=True),
    Case("zero scale", scale=0.0, causal=True),
    Case("causal, more keys", causal=True, lengths=ODD),
    Case("causal, more queries", causal=True, lengths=TALL),
    Case("bottom right", causal=True, bottom_right=True, lengths=ODD),
    Case("bottom right, more queries", causal=True, bottom_right=True, lengths=(384, 128)),
    Case(
        "bottom right, lengths",
        causal=True,
        bottom_right=True,
        lengths=(300, 300),
        q_lengths=[290, 20],
        kv_lengths=[100, 277],
    ),
    Case("bottom right, window", window=(20, 5), bottom_right=True, lengths=ODD),
    Case("causal window", causal=True, window=(31, 9), lengths=(384, 384)),
    Case("two-sided window", window=(40, 17), lengths=(384, 384)),
    Case("left window only", window=(40, None), lengths=(384, 384)),
    Case("right window only", window=(None, 17), lengths=(384, 384)),
    Case("window of one", window=(0, 0)),
    Case("window past the keys", window=(10, 0), lengths=(512, 128)),
    Case("window past the lengths", window=(10, 3), lengths=(384, 384), kv_lengths=[50, 384]),
    Case("query lengths", q_lengths=[100, 31]),
    Case("key lengths", kv_lengths=[128, 1], heads=GQA),
    Case("both lengths", q_lengths=[50, 113], kv_lengths=[203, 64], lengths=ODD, causal=True),
    Case(
        "decoding",
        lengths=(1, 384),
        heads=(8, 2),
        kv_lengths=[384, 77],
        causal=True,
        bottom_right=True,
    ),
    Case(
        "decoding a window",
        lengths=(1, 384),
        kv_lengths=[384, 77],
        window=(99, 0),
        bottom_right=True,
    ),
]

IDS = packing([100, 1, 130, 25], [200, 30], tokens=256)
PACKED = {"lengths": (256, 256), "ids": IDS}
SHUFFLED = np.random.default_rng(0).integers(-1, 4, (2, 256))
SEQUENCES = {
    "batch": (),
    "lengths": (300, 400),
    "ragged": ([100, 0, 1, 150, 9], [130, 20, 70, 90, 0]),
}

RAGGED = [
    Case("packed", **PACKED, kernel="ragged"),
    Case("packed, causal", **PACKED, causal=True, heads=GQA, sizes=(192, 128), kernel="ragged"),
    Case("packed, window", **PACKED, window=(20, 7), sizes=(72, 72), kernel="ragged"),
    Case("packed, lengths", **PACKED, q_lengths=[200, 256], kv_lengths=[150, 100], kernel="ragged"),
    Case("packed, bottom right", **PACKED, kv_lengths=[240, 256], causal=True, bottom_right=True),
    Case("packed, gaps", lengths=(256, 256), ids=np.where(IDS == 1, -5, 9 - IDS), kernel="ragged"),
    Case(
        "packed, many",
        lengths=(256, 256),
        ids=packing([10] * 25, [256], tokens=256),
        kernel="ragged",
    ),
    Case("packed, all padding", ids=np.full((2, 128), -1), kernel="ragged"),
    Case("packed, hint met", **PACKED, max_segments=4, kernel="ragged batch=8"),
    Case("packed, hint too low", **PACKED, max_segments=3, causal=True, kernel="segment_ids"),
    Case("ids that return", lengths=(256, 256), ids=IDS % 2, causal=True, kernel="segment_ids"),
    Case("shuffled ids", lengths=(256, 256), ids=SHUFFLED, heads=GQA, kernel="segment_ids"),
    Case("shuffled ids, odd", lengths=(203, 203), ids=SHUFFLED[:, :203], window=(50, 9)),
    Case("ragged", **SEQUENCES, heads=GQA),
    Case("ragged, causal", **SEQUENCES, causal=True, sizes=(64, 128)),
    Case("ragged, bottom right", **SEQUENCES, causal=True, bottom_right=True),
    Case("ragged, window", **SEQUENCES, window=(30, 4), bottom_right=True, dtype=jnp.float16),
    Case("ragged, every option", **SEQUENCES, causal=True, cap=3.0, sinks=True, residual=True),
    Case("ragged, dropout", **SEQUENCES, causal=True, bottom_right=True, dropout=0.2),
    Case("ragged, reproducible", **SEQUENCES, causal=True, reproducible=True, heads=GQA),
    Case("ragged, one query", batch=(), lengths=(1, 70), heads=GQA, ragged=([0, 1], [20, 45])),
]

BROADCASTS = [shape for shape in itertools.product((2, 1), (4, 1), (128, 1), (192, 1))]
WIDE = {"lengths": (128, 192), "heads": GQA}

BIASED = [
    *(Case(f"bias {shape}", **WIDE, bias=shape) for shape in BROADCASTS),
    *(Case(f"mask {shape}", **WIDE, mask=shape) for shape in BROADCASTS),
    Case("bias of lower rank", **WIDE, bias=(128, 192), mask=(192,)),
    Case("bias shared by rows", batch=(3,), heads=(4, 4), bias=(1, 4, 128, 128), kernel="batch=4"),
    Case("bias shared by some rows", batch=(2, 3), bias=(2, 1, 2, 128, 128)),
    Case("bias shared by outer rows", batch=(2, 3), bias=(1, 3, 1, 128, 128), causal=True),
    Case("bias, odd lengths", lengths=ODD, bias=(2, 2, *ODD), causal=True),
    Case("bias, odd slices", batch=(3, 2), lengths=ODD, heads=(3, 1), bias=(3, 1, 1, *ODD)),
    Case("float32 bias", **WIDE, bias=(1, 4, 128, 192), bias_dtype=jnp.float32),
    Case(
        "float32 key bias", **WIDE, bias=(2, 1, 1, 192), bias_dtype=jnp.float32, dtype=jnp.float16
    ),
    Case(
        "large float32 bias",
        bias=(2, 128, 128),
        bias_dtype=jnp.float32,
        edit=lambda arrays: arrays.update(bias=arrays["bias"] + 1000),
    ),
    Case(
        "bias and key mask", batch=(3,), sizes=(32, 32), bias=(1, 2, 128, 128), mask=(3, 1, 1, 128)
    ),
    Case(
        "float32 bias and key mask",
        bias=(1, 2, 128, 128),
        bias_dtype=jnp.float32,
        mask=(2, 1, 1, 128),
    ),
    Case("query bias, residual", **WIDE, bias=(2, 1, 128, 1), residual=True, sinks=True),
    Case(
        "bias, bottom right",
        **WIDE,
        bias=(128, 192),
        causal=True,
        bottom_right=True,
        kv_lengths=[99, 150],
    ),
]


def _outer(valid_queries, valid_keys):
    return valid_queries[:, None, :, None] & valid_keys[:, None, None, :]


_TOKENS = np.arange(256)
_CAUSAL = np.tri(256, dtype=bool)
_PREFIX = np.array([[200], [77]]) > _TOKENS
_SUFFIX = _PREFIX[:, ::-1]
_SAME = IDS[:, None, :, None] == IDS[:, None, None, :]
_ALL = np.ones((2, 256), bool)
_ONE_HOLE = _CAUSAL & ((_TOKENS[:, None] != 200) | (_TOKENS != 3))
_PREFIX_LM = _CAUSAL | (_TOKENS < 40)
_SQUARE = {"lengths": (256, 256)}

STRUCTURED_MASKS = [
    Case("causal mask", **_SQUARE, mask=_CAUSAL, kernel="right=0 -bias -lengths"),
    Case("causal mask by head", **_SQUARE, mask=np.tile(_CAUSAL, (2, 2, 1, 1)), kernel="-bias"),
    Case("padding mask", **_SQUARE, mask=_outer(_PREFIX, _PREFIX), kernel="-bias"),
    Case(
        "causal padding mask",
        **_SQUARE,
        mask=_outer(_ALL, _PREFIX) & _CAUSAL,
        kernel="right=0 -bias",
    ),
    Case("left padding mask", **_SQUARE, mask=_outer(_SUFFIX, _SUFFIX) & _CAUSAL, kernel="-bias"),
    Case("packing mask", **_SQUARE, mask=_SAME, kernel="ragged"),
    Case(
        "causal packing mask", **_SQUARE, mask=_SAME & _CAUSAL, heads=GQA, kernel="ragged right=0"
    ),
    Case("packing mask, is_causal", **_SQUARE, mask=_SAME, causal=True, kernel="ragged"),
    Case("key prefix mask", **_SQUARE, mask=_PREFIX[:, None, None], kernel="-bias -ragged"),
    Case("key suffix mask", **_SQUARE, mask=_SUFFIX[:, None, None], causal=True, kernel="ragged"),
    Case("decode mask", lengths=(1, 256), mask=_PREFIX[:, None, None], kernel="lengths -bias"),
    Case("causal mask and bias", **_SQUARE, mask=_CAUSAL, bias=(2, 256, 256), kernel="right=0"),
    Case(
        "padding mask, window",
        **_SQUARE,
        mask=_outer(_PREFIX, _PREFIX),
        window=(30, 0),
        kernel="-bias",
    ),
    Case("causal mask with a hole", **_SQUARE, mask=_ONE_HOLE, kernel="bias"),
    Case("causal mask in one head", **_SQUARE, mask=np.stack([_CAUSAL, _CAUSAL.T]), kernel="bias"),
    Case("prefix LM mask", **_SQUARE, mask=_PREFIX_LM, kernel="bias"),
    Case(
        "blocks that share keys",
        **_SQUARE,
        mask=_TOKENS[:, None] // 128 <= _TOKENS // 128,
        kernel="bias",
    ),
]

OPTIONS = [
    Case("soft cap", cap=2.0, lengths=ODD),
    Case("soft cap, causal window", cap=2.0, causal=True, window=(70, 0), lengths=(384, 384)),
    Case("soft cap, lengths", cap=2.0, q_lengths=[100, 3], kv_lengths=[64, 128], heads=GQA),
    Case("soft cap, packed", **PACKED, cap=2.0, causal=True, kernel="ragged"),
    Case("sinks", sinks=True, heads=GQA, causal=True, q_lengths=[128, 50]),
    Case("sinks, one query", sinks=True, lengths=(1, 200), heads=GQA),
    Case("dropout", dropout=0.3, lengths=ODD, heads=GQA),
    Case("dropout, packed", **PACKED, dropout=0.1, causal=True, kernel="ragged"),
    Case("residual", residual=True, lengths=ODD, heads=GQA, kv_lengths=[0, 150]),
    Case("residual, head size 256", residual=True, sizes=(256, 256), causal=True),
    Case("residual, packed", **PACKED, residual=True, sizes=(128, 128), kernel="ragged"),
    Case("reproducible", reproducible=True, causal=True, heads=GQA, lengths=ODD),
]


def _very_negative_logits(arrays):
    for name, first_feature in (("query", 1), ("key", -15 * arrays["key"].shape[-1] ** 0.5 * 8)):
        arrays[name] *= 0.1
        arrays[name][..., 0] = first_feature


def _hide_a_row(arrays):
    arrays["bias"][..., 5, :] = -np.inf
    arrays["bias"][..., 70, 1:] = -np.inf


def _hide_first_keys(value):
    def edit(arrays):
        arrays["bias"][..., :150] = value

    return edit


def _huge_sink(arrays):
    arrays["sinks"][0] = 3e38


def _garbage_in_padding(arrays):
    for x in arrays.values():
        x[0, 100:] = 1e4


FAULTS = [
    *(
        Case(
            f"very negative logits {lengths} {size}",
            lengths=lengths,
            sizes=(size, size),
            edit=_very_negative_logits,
        )
        for lengths, size in [
            ((704, 704), 64),
            ((64, 64), 64),
            ((64, 64), 128),
            ((1, 128), 64),
            ((128, 128), 64),
        ]
    ),
    Case("empty rows", batch=(3,), **_SQUARE, q_lengths=[256, 0, 100], kv_lengths=[0, 256, 77]),
    Case(
        "empty rows, ids that return",
        batch=(3,),
        lengths=(333, 333),
        ids=np.arange(333) // 50 % np.array([[99], [3], [2]]),
        causal=True,
        q_lengths=[0, 130, 333],
        kv_lengths=[333, 130, 0],
    ),
    Case("mask with an empty row", **_SQUARE, mask=_ONE_HOLE & (_TOKENS[:, None] != 9)),
    Case("bias with an empty row", bias=(2, 1, 128, 128), edit=_hide_a_row),
    *(
        Case(
            f"bias of {value:.0e}, {dtype.dtype}",
            **_SQUARE,
            dtype=dtype,
            bias=(256, 256),
            bias_dtype=bias_dtype,
            edit=_hide_first_keys(value),
        )
        for value, dtype, bias_dtype in [
            (-1e9, jnp.bfloat16, None),
            (-1e30, jnp.bfloat16, None),
            (-3.38e38, jnp.bfloat16, None),
            (-1e9, jnp.float16, jnp.float32),
            (-65504, jnp.float16, None),
        ]
    ),
    Case(
        "key mask that hides a row",
        **_SQUARE,
        sizes=(32, 32),
        dtype=jnp.float16,
        bias=(256, 256),
        mask=(_TOKENS % 7 > 0) & (np.array([150, 256]).reshape(2, 1, 1, 1) <= _TOKENS),
    ),
    Case("window without is_causal", **_SQUARE, window=(31, 0)),
    Case("key bias", **_SQUARE, bias=(2, 1, 1, 256)),
    Case(
        "packed 256/128",
        batch=(1,),
        lengths=(1024, 1024),
        sizes=(256, 128),
        ids=packing([300, 1, 0, 599, 124], tokens=1024),
        kernel="ragged",
    ),
    Case(
        "lengths outside the buffer",
        batch=(3,),
        q_lengths=[-5, 999, 2**31 - 1],
        kv_lengths=[7, -(2**31), 129],
    ),
    Case(
        "garbage in padding", q_lengths=[100, 128], kv_lengths=[100, 128], edit=_garbage_in_padding
    ),
    Case("huge sink", sinks=True, edit=_huge_sink),
    Case("one query, one key", lengths=(1, 1), bias=(2, 2, 1, 1)),
    Case("one token with an id", lengths=(1, 1), ids=[[4], [-1]], kernel="-segment_ids"),
    Case("one key", lengths=(50, 1)),
    Case("one of everything", batch=(1,), heads=(1, 1), lengths=(1, 64)),
]

FACTORS = {
    "band": [
        {},
        {"causal": True},
        {"window": (60, 20)},
        {"causal": True, "bottom_right": True, "q_lengths": [150, 200]},
    ],
    "padding": [{}, {"kv_lengths": [200, 131]}],
    "ids": [{}, {"ids": IDS[:, :200]}, {"ids": SHUFFLED[:, :200]}],
    "bias": [
        {},
        {"bias": (1, 4, 200, 200)},
        {"bias": (2, 1, 1, 200)},
        {"bias": (2, 1, 200, 200), "bias_dtype": jnp.float32},
    ],
    "mask": [
        {},
        {"mask": (2, 1, 1, 200)},
        {"mask": (1, 1, 200, 200)},
        {"mask": _CAUSAL[:200, :200]},
    ],
    "cap": [{}, {"cap": 4.0}],
    "sinks": [{}, {"sinks": True}],
    "dropout": [{}, {"dropout": 0.25}],
    "residual": [{}, {"residual": True}],
    "reproducible": [{}, {"reproducible": True}],
    "heads": [{"heads": (4, 4)}, {"heads": GQA, "sizes": (128, 64)}],
    "dtype": [{}, {"dtype": jnp.float16}],
}


def pairwise_mixes():
    """Greedily picks problems until any two choices of different factors have met in one."""
    rng = random.Random(0)

    def draw():
        return [(name, rng.randrange(len(levels))) for name, levels in FACTORS.items()]

    choices = [(name, level) for name, levels in FACTORS.items() for level in range(len(levels))]
    unmet = {(a, b) for a, b in itertools.combinations(choices, 2) if a[0] != b[0]}
    while unmet:
        draws = [draw() for _ in range(200)]
        best = max(draws, key=lambda mix: len(unmet.intersection(itertools.combinations(mix, 2))))
        unmet.difference_update(itertools.combinations(best, 2))
        case = Case("mix " + " ".join(f"{name}{n}" for name, n in best if n), lengths=(200, 200))
        for name, level in best:
            case = dataclasses.replace(case, **FACTORS[name][level])
        yield case


def _few(name, queries, heads, forward, **options):
    """A few queries over many keys, which the forward packs."""
    options = {
        "lengths": (queries, 8200 if options.get("bottom_right") else 2100),
        "batch": (3,),
        **options,
    }
    return Case(f"few queries, {name}", heads=heads, forward_kernel=forward, **options)


_NEWEST = {"causal": True, "bottom_right": True}
_MANY_HEADS = {"batch": (2,), "sizes": (16, 16)}
FEW_QUERIES = [
    _few("as heads", 3, (14, 2), "queries=1 heads=42/2", kv_lengths=[2100, 0, 129]),
    _few("ungrouped", 64, (2, 2), "queries=1", q_lengths=[64, 0, 9], dtype=jnp.float16),
    _few("causal", 4, (8, 2), "queries=1", **_NEWEST, sizes=(128, 128), sinks=True),
    _few("causal, lengths", 5, GQA, "queries=1", **_NEWEST, kv_lengths=[2100, 3, 0], residual=True),
    _few(
        "causal, both lengths",
        32,
        (4, 1),
        "queries=1",
        **_NEWEST,
        q_lengths=[7, 32, 0],
        kv_lengths=[1000, 32, 50],
        sizes=(256, 256),
    ),
    _few("ahead", 6, GQA, "queries=1", window=(None, 2), bottom_right=True, kv_lengths=[900, 5, 1]),
    _few(
        "as tokens",
        9,
        (72, 9),
        "queries=72",
        **_MANY_HEADS,
        kernel="queries=72",
        cap=4.0,
        q_lengths=[9, 4],
        residual=True,
    ),
    Case(
        "few queries, backward",
        (2,),
        (20, 2100),
        (16, 8),
        q_lengths=[20, 7],
        kv_lengths=[1500, 2100],
        residual=True,
    ),
    _few("as tokens, key mask", 2, (72, 9), "queries=16", **_MANY_HEADS, mask=(2, 1, 1, 2100)),
    _few("as tokens, causal", 3, (72, 9), "queries=24", **_MANY_HEADS, **_NEWEST, cap=4.0),
]

CASES = [
    *PLAIN,
    *FEW_QUERIES,
    *RAGGED,
    *BIASED,
    *STRUCTURED_MASKS,
    *OPTIONS,
    *FAULTS,
    *pairwise_mixes(),
]
