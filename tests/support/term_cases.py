"""Problems with a bias, ALiBi, dropout or float32, for each family of our own kernels."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.support.cases import GQA, IDS, ODD, PACKED, SEQUENCES, SHUFFLED, TALL
from tests.support.problems import Case

_LONG = (330, 650)
_SQUARE = {"lengths": (600, 600), "batch": (2,)}
_TOKENS = np.arange(600)
_BLOCKS = np.kron(np.random.default_rng(0).random((2, 1, 5, 5)) < 0.5, np.ones((128, 128), bool))


def _as_mask(is_shown, hidden=-1e9):
    def edit(arrays):
        arrays["bias"] = np.where(is_shown, arrays["bias"], hidden)

    return edit


def _magnified(**factors):
    def edit(arrays):
        arrays.update({name: arrays[name] * factor for name, factor in factors.items()})

    return edit


def _with_offsets(arrays):
    rng = np.random.default_rng(1)
    for name in ("key", "value"):
        arrays[name] += 8 * rng.normal(size=arrays[name].shape[-2:])


ALIBI = [
    Case("alibi", lengths=_LONG, heads=GQA, alibi=(4,)),
    Case("alibi by row, causal", **_SQUARE, alibi=(2, 2), causal=True, sizes=(128, 128)),
    Case("alibi from the end", lengths=ODD, alibi=(2,), bottom_right=True, dtype=jnp.float16),
    Case(
        "alibi from the end, lengths",
        lengths=TALL,
        alibi=(2,),
        bottom_right=True,
        causal=True,
        q_lengths=[50, 203],
        kv_lengths=[113, 70],
    ),
    Case("alibi, packed", **PACKED, alibi=(2,), causal=True),
    Case(
        "alibi from the end, packed", **PACKED, alibi=(2,), bottom_right=True, kv_lengths=[200, 256]
    ),
    Case(
        "alibi, bias and cap", lengths=ODD, alibi=(2,), bias=(1, 1, *ODD), cap=3.0, max_logits=True
    ),
    Case(
        "alibi, a mask that is a length",
        lengths=ODD,
        alibi=(2,),
        bottom_right=True,
        mask=np.arange(203) < 150,
    ),
    Case(
        "alibi, decoding",
        lengths=(3, 2100),
        heads=(8, 2),
        alibi=(8,),
        causal=True,
        bottom_right=True,
        kv_lengths=[2100, 777],
    ),
    Case("alibi, few queries", lengths=(5, 300), heads=(6, 2), alibi=(2, 6), cap=5.0),
]
RAGGED_ALIBI = [
    Case("alibi, ragged", **SEQUENCES, alibi=(2,), window=(40, 9)),
    Case(
        "alibi from the end, ragged",
        **SEQUENCES,
        alibi=(4,),
        heads=GQA,
        bottom_right=True,
        dropout=0.2,
    ),
]

ADDITIVE_MASKS = [
    Case(
        "additive causal mask",
        **_SQUARE,
        bias=(1, 1, 600, 600),
        edit=_as_mask(_TOKENS[:, None] >= _TOKENS),
    ),
    Case(
        "additive blocks",
        **_SQUARE,
        heads=GQA,
        bias=(2, 1, 600, 600),
        bias_dtype=jnp.float32,
        edit=_as_mask(_BLOCKS[..., :600, :600], -np.inf),
        reproducible=True,
    ),
    Case(
        "additive padding",
        **_SQUARE,
        bias=(2, 1, 1, 600),
        edit=_as_mask(np.array([70, 450]).reshape(2, 1, 1, 1) > _TOKENS),
    ),
    Case(
        "bias beside padding",
        **_SQUARE,
        bias=(1, 2, 600, 600),
        mask=np.array([70, 450]).reshape(2, 1, 1, 1) <= _TOKENS,
        dropout=0.1,
    ),
]

# For each way in which the backward divides its work and its shared memory.
WIDE = [
    Case(f"{name} {sizes}", batch=(2,), lengths=(200, 270), heads=(2, 1), sizes=sizes, **options)
    for sizes in [(16, 16), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
    for name, options in {
        "bias and dropout": {"bias": (1, 2, 200, 270), "dropout": 0.2, "causal": True},
        "float32 bias, cap": {
            "bias": (2, 1, 200, 270),
            "bias_dtype": jnp.float32,
            "cap": 4.0,
            "mask": (2, 1, 1, 270),
        },
        "unshared bias": {"bias": (2, 2, 200, 270), "window": (70, 20), "kv_lengths": [270, 131]},
        "alibi, dropout and a mask": {"alibi": (2,), "dropout": 0.2, "mask": (200, 270)},
    }.items()
]

_SHARED = {"batch": (3,), "lengths": _LONG, "heads": GQA}
SHARED = [
    Case("shared bias and a mask", **_SHARED, bias=(1, 4, *_LONG), mask=(3, 1, *_LONG)),
    Case(
        "shared bias and lengths",
        **_SHARED,
        bias=_LONG,
        q_lengths=[330, 0, 70],
        kv_lengths=[129, 650, 400],
        window=(100, 0),
        bottom_right=True,
    ),
    Case(
        "shared float32 bias, alibi",
        **_SHARED,
        bias=(3, 1, *_LONG),
        bias_dtype=jnp.float32,
        mask=(3, 1, 1, 650),
        alibi=(4,),
        sizes=(192, 128),
    ),
    Case(
        "shared bias, key mask of each head",
        **_SHARED,
        bias=_LONG,
        mask=(1, 4, 1, 650),
        dtype=jnp.float16,
    ),
    Case(
        "shared bias of short rows",
        batch=(2, 45),
        lengths=(144, 144),
        heads=(3, 3),
        sizes=(48, 24),
        bias=(2, 1, 3, 144, 144),
        mask=(2, 45, 1, 1, 144),
    ),
    Case(
        "shared bias beyond L2",
        lengths=(1100, 1000),
        heads=(4, 2),
        sizes=(16, 16),
        bias=(1, 4, 1100, 1000),
        causal=True,
    ),
]

_WINDOWS = {"batch": (5,), "heads": (3, 3), "sizes": (32, 32)}
SMALL = [
    Case(
        "thousands of heads",
        batch=(300,),
        heads=(4, 4),
        lengths=(20, 24),
        bias=(1, 4, 20, 24),
        edit=_with_offsets,
    ),
    Case(
        "unshared float32 bias",
        lengths=_LONG,
        bias=(2, 2, *_LONG),
        bias_dtype=jnp.float32,
        mask=(2, 1, 1, 650),
    ),
    Case("windows of 49", **_WINDOWS, lengths=(49, 49), bias=(1, 3, 49, 49)),
    Case(
        "shifted windows of 144",
        **_WINDOWS | {"batch": (3, 2)},
        lengths=(144, 144),
        bias=(1, 2, 3, 144, 144),
        bias_dtype=jnp.float32,
    ),
    Case(
        "triangle",
        batch=(2, 9),
        lengths=(72, 72),
        sizes=(16, 16),
        bias=(2, 1, 2, 72, 72),
        mask=(2, 9, 1, 1, 72),
        dtype=jnp.float16,
    ),
    Case(
        "many rows",
        batch=(70,),
        lengths=(40, 40),
        sizes=(16, 16),
        bias=(2, 40, 40),
        kv_lengths=np.arange(70),
    ),
    Case(
        "key bias of each head",
        **_WINDOWS,
        lengths=(200, 100),
        bias=(3, 1, 100),
        window=(60, 5),
        sinks=True,
    ),
    Case(
        "small, ids and dropout",
        lengths=(256, 256),
        sizes=(24, 8),
        bias=(256, 256),
        ids=IDS,
        dropout=0.3,
        heads=GQA,
    ),
    Case(
        "bias of the other type",
        lengths=ODD,
        bias=(1, 2, *ODD),
        bias_dtype=jnp.float16,
        residual=True,
    ),
]

FLOAT32 = [
    dataclasses.replace(case, name=f"float32, {case.name}", dtype=jnp.float32)
    for case in [
        Case("plain", lengths=ODD),
        Case("causal", lengths=(300, 300), causal=True, heads=GQA, sizes=(128, 128)),
        Case("odd sizes", lengths=TALL, sizes=(20, 72), window=(30, 7), bottom_right=True),
        Case(
            "lengths",
            batch=(3,),
            lengths=ODD,
            sizes=(48, 96),
            q_lengths=[0, 113, 17],
            kv_lengths=[9, 0, 150],
            residual=True,
        ),
        Case("few keys", batch=(1,), lengths=(700, 20), heads=(4, 1), sizes=(16, 16)),
        Case("one query", lengths=(1, 300), heads=GQA, kv_lengths=[300, 41]),
        Case("cap and sinks", lengths=ODD, cap=2.0, sinks=True, max_logits=True, sizes=(32, 32)),
        Case("sinks", lengths=ODD, sinks=True, residual=True, causal=True, sizes=(32, 32)),
        Case("packed", **PACKED, causal=True, sizes=(32, 32)),
        Case(
            "shuffled ids",
            lengths=ODD,
            ids=SHUFFLED[:, :113],
            kv_ids=SHUFFLED[:, 50:253],
            sizes=(32, 32),
        ),
        Case("ragged", **SEQUENCES, causal=True, bottom_right=True, heads=GQA, sizes=(32, 32)),
        Case("mask", lengths=ODD, mask=(2, 4, *ODD), heads=GQA, sizes=(32, 32)),
        Case("key mask", lengths=ODD, mask=(2, 1, 1, 203), sizes=(32, 32)),
        Case(
            "ranges and blocks",
            lengths=(200, 300),
            key_ranges=[(np.arange(200), np.arange(200) + 90), (0, 5)],
            blocks=(1, 2, 5, 4),
            block_size=(40, 75),
            sizes=(16, 16),
        ),
        Case("traced window", lengths=ODD, window=(20, 3), traces_window=True, sizes=(16, 16)),
        Case("bias and key mask", batch=(3,), lengths=ODD, bias=(2, *ODD), mask=(3, 1, 1, 203)),
        Case(
            "narrow bias",
            lengths=ODD,
            bias=(2, 1, *ODD),
            bias_dtype=jnp.bfloat16,
            causal=True,
            sizes=(128, 128),
        ),
        Case("dropout", lengths=ODD, dropout=0.3, heads=GQA, bias=(203,)),
        Case(
            "alibi",
            lengths=ODD,
            alibi=(2,),
            bottom_right=True,
            kv_lengths=[203, 99],
            sizes=(32, 32),
        ),
        dataclasses.replace(RAGGED_ALIBI[1], sizes=(16, 64)),
        dataclasses.replace(ADDITIVE_MASKS[0], sizes=(16, 16), batch=(1,)),
        Case("offsets", lengths=(256, 256), causal=True, edit=_with_offsets),
        Case(
            "tiny and huge", lengths=ODD, edit=_magnified(query=1e-9, key=1e9, value=1e9, dout=1e-9)
        ),
        Case("all tiny", lengths=ODD, edit=_magnified(query=1e-9, key=1e-9, value=1e-9, dout=1e-9)),
    ]
]

# One key has all of a query's weight.
HUGE_LOGITS = Case(
    "huge logits",
    dtype=jnp.float32,
    lengths=(40, 24),
    edit=_magnified(query=1e9, key=1e9, value=1e9),
)
# No bias here becomes a mask, as a long one that the heads share would.
FOUR_WARPGROUPS = [
    Case("no bias", lengths=(250, 197), heads=GQA, kv_lengths=[197, 9], sinks=True),
    Case("no bias, window", lengths=(400, 400), window=(90, 30), dtype=jnp.float16),
    Case("bias, key mask", lengths=_LONG, heads=GQA, bias=(1, 4, *_LONG), mask=(2, 1, 1, 650)),
    Case("key bias, causal", **_SQUARE, bias=(2, 2, 1, 600), causal=True, sinks=True, cap=9.0),
    Case("many keys", (1,), (70, 4200), bias=(1, 1, 70, 4200), max_logits=True),
    Case(
        "float32 bias, lengths",
        lengths=(256, 256),
        kv_lengths=[200, 9],
        bias=(1, 2, 256, 256),
        bias_dtype=jnp.float32,
    ),
]
