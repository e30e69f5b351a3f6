"""The problems of the thorough check: every option, every known fault, and random mixes."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fattn._check.case import Arrays, Case, packing
from jax_fattn._check.drawn import drawn_case
from jax_fattn._check.functions import Functions
from jax_fattn._check.key_lists import KeyLists
from jax_fattn._check.serving import ServingCase
from jax_fattn._problem import FP8_DTYPES

_RANDOM_MIXES = 40


_FUNCTIONS = Functions(
    lambda t, s, b, h, q, k: s * jnp.exp(t["heat"][h] / 4) + t["table"][h, jnp.clip(q - k, 0, 40)],
    shapes={"heat": ("N",), "table": ("N", 41)},
)


def _lower_logits(arrays: Arrays) -> None:
    """Lowers the logits to about -120, where a partly filled tile has given NaN."""
    for name, first_feature in (("query", 1), ("key", -960)):
        arrays[name] *= 0.1
        arrays[name][..., 0] = first_feature


def _training() -> list[Case]:
    case = functools.partial(Case, lengths=(256, 256), heads=(4, 2))
    ids, tokens = packing([100, 1, 130, 25], [200, 30], tokens=256), np.arange(256)
    ragged: dict[str, Any] = {"batch": (), "ragged": ([90, 0, 1, 150, 9], [60, 20, 70, 90, 0])}
    latent: dict[str, Any] = {"heads": (32, 1), "sizes": (576, 512), "shares_value": True}
    bias = (1, 4, 256, 256)
    head_sizes = [(n, n) for n in (20, 32, 72, 96, 128, 256, 512)]
    head_sizes += [(160, 128), (192, 128), (64, 256)]
    return [
        case("plain", has_wide_logits=True),
        case("scale", scale=-0.3),
        case("many tiles", batch=(4,), lengths=(1100, 1100), heads=(8, 8), causal=True),
        case("float16", dtype=jnp.float16, lengths=(113, 203)),
        case("float32", dtype=jnp.float32, causal=True),
        case(
            "TF32 at head size 128",
            dtype=jnp.float32,
            has_tf32=True,
            sizes=(128, 128),
            ids=ids,
            sinks=True,
        ),
        case(
            "TF32 with a bias and dropout",
            dtype=jnp.float32,
            has_tf32=True,
            sizes=(32, 32),
            bias=bias,
            mask=(2, 1, 1, 256),
            dropout=0.1,
        ),
        *(case(f"head sizes {d}/{dv}", sizes=(d, dv), causal=True) for d, dv in head_sizes),
        case("window", window=(40, 17), sizes=(128, 128)),
        case("window at head size 256", window=(40, 17), sizes=(256, 256)),
        case("bottom right", lengths=(300, 128), causal=True, bottom_right=True),
        case("empty rows", batch=(3,), q_lengths=[256, 0, 100], kv_lengths=[0, 256, 77]),
        case("very negative logits", lengths=(704, 704), edit=_lower_logits),
        case("one query", lengths=(1, 128), edit=_lower_logits),
        case("packed", ids=ids, max_segments=4, causal=True, sizes=(128, 128)),
        case("packed at 256/128", ids=ids, sizes=(256, 128)),
        case("ids that return", ids=ids % 2, causal=True),
        case("ragged", **ragged, causal=True, bottom_right=True),
        case("ragged with dropout", **ragged, dropout=0.2),
        case("bias", bias=bias),
        case("bias with dropout", bias=bias, dropout=0.1),
        case("bias at 192/128", bias=bias, sizes=(192, 128)),
        case("bias at head size 256", bias=bias, sizes=(256, 256)),
        case("float32 bias", bias=bias, bias_dtype=jnp.float32),
        case("bias and key mask", bias=bias, mask=(2, 1, 1, 256), sizes=(32, 32)),
        case("key bias", bias=(2, 1, 1, 256)),
        case("ALiBi", alibi=(4,), causal=True, trains_alibi=True),
        case("score_mod", functions=_FUNCTIONS, causal=True),
        case(
            "mask_mod", functions=Functions(mask=lambda _, b, h, q, k: abs(q // 16 - k // 16) < 3)
        ),
        case("any mask", mask=(2, 1, 256, 256)),
        case(
            "ranges and blocks",
            key_ranges=[(0, 9), (tokens - 99, tokens)],
            blocks=(4, 4, 8),
            block_size=(64, 32),
        ),
        case("ids of keys", ids=ids, kv_ids=ids[::-1], window=(150, 9), traces_window=True),
        case("causal mask", mask=tokens[:, None] >= tokens),
        case("lists of blocks", lists=KeyLists(3, 64, by_head=True), causal=True),
        case("lists of a latent", **latent, lengths=(40, 256), lists=KeyLists(100)),
        case("soft cap", cap=2.0, causal=True, kv_lengths=[256, 100]),
        case("soft cap and bias", cap=2.0, bias=bias),
        case("sinks", sinks=True, window=(63, 0), max_logits=True),
        case("dropout", dropout=0.3),
        case("residual", residual=True, causal=True),
        case("reproducible", reproducible=True, causal=True),
    ]


def _serving() -> list[Case]:
    decoding = functools.partial(
        ServingCase,
        batch=(3,),
        lengths=(1, 2048),
        heads=(8, 2),
        sizes=(128, 128),
        kv_lengths=[2048, 0, 777],
        causal=True,
        bottom_right=True,
    )
    fp8 = functools.partial(ServingCase, dtype=jnp.float8_e4m3fn, sizes=(128, 128))
    return [
        decoding("decoding"),
        decoding("decoding a full cache", kv_lengths=None),
        decoding("decoding ungrouped", heads=(4, 4), sizes=(64, 64), dtype=jnp.float16),
        decoding("decoding one head", batch=(1,), heads=(1, 1), kv_lengths=[1500]),
        decoding("decoding a window", window=(99, 0), sinks=True),
        decoding("decoding with ALiBi", alibi=(8,)),
        decoding("drafts", lengths=(4, 8192), kv_lengths=[8192, 3, 5000]),
        decoding("paged", page_size=16),
        decoding("paged, one key head", page_size=128, heads=(32, 1)),
        decoding("paged, pages of 48", page_size=48, lengths=(1, 2064), cap=3.0),
        decoding("paged chunks", page_size=16, lengths=(150, 2048), q_lengths=[150, 0, 9]),
        decoding("paged latent", page_size=64, heads=(16, 1), sizes=(576, 512)),
        decoding(
            "paged latent in one pool",
            page_size=64,
            heads=(16, 1),
            sizes=(576, 512),
            shares_pool=True,
        ),
        decoding("paged tree", page_size=16, lengths=(5, 2048), has_tree=True),
        *(
            decoding(
                f"paged {jnp.dtype(stored)} under {jnp.dtype(dtype)}",
                page_size=16,
                stored=stored,
                dtype=dtype,
            )
            for stored in FP8_DTYPES
            for dtype in (jnp.bfloat16, jnp.float16)
        ),
        ServingCase("few queries", lengths=(8, 2048), heads=(8, 2)),
        ServingCase("prefill", lengths=(512, 512), heads=(8, 2), causal=True),
        ServingCase("wide value", lengths=(256, 256), sizes=(128, 256)),
        fp8("FP8", lengths=(512, 512), causal=True),
        fp8("FP8 over many keys", batch=(1,), lengths=(64, 4096)),
        fp8("FP8 with lengths", dtype=jnp.float8_e5m2, kv_lengths=[0, 100]),
    ]


def problems() -> list[Case]:
    return [*_training(), *_serving(), *map(drawn_case, range(_RANDOM_MIXES))]
