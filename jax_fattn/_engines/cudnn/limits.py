"""What cuDNN cannot do, or does wrong, and what is done about it.

It binds no other engine. No version of cuDNN is tested anywhere else.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jax_fattn._engines import tuning
from jax_fattn._engines.cudnn.facts import Facts, Rule

_HALF_DTYPES = (jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16))
_WORKSPACE_BYTES = 3 << 29  # The native code cuts a call into launches of this much.


_SM80, _SM90, _SM100, _SM110, _SM120 = (range(n, n + 10) for n in (80, 90, 100, 110, 120))
_SM107 = (107,)  # The rules for sm100 cover it too.
_SMALL_GPUS = (*_SM80, *range(110, 1000))
_UPGRADE = "Upgrade it: pip install -U nvidia-cudnn-cu{cuda}."
_EARLIER_CUDNN = "Use cuDNN 9.27: pip install 'nvidia-cudnn-cu{cuda}==9.27.*'."
_AS_A_MASK = "as a mask, if that has at most 2**30 pairs on a device"
_SMALLER_HEADS = "Use smaller heads."


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pad_heads(multiple: int) -> Callable[[Facts], dict[str, Any]]:
    return lambda f: {
        "qk_dim": _round_up(f.qk_dim, multiple),
        "v_dim": _round_up(f.v_dim, multiple),
    }


def _to(**changes: Any) -> Callable[[Facts], dict[str, Any]]:
    return lambda _: changes


def _wide_pair(f: Facts) -> dict[str, Any]:
    qk_dim, v_dim = (192, 128) if f.qk_dim <= 192 and f.v_dim <= 128 else (256, 256)
    return {"qk_dim": qk_dim, "v_dim": v_dim}


def _may_be(test: Callable[[], Any]) -> bool:
    """A test on sequence lengths, which counts as true if they are symbolic and leave it open."""
    try:
        return bool(test())
    except Exception as error:
        if type(error).__name__ != "InconclusiveDimensionOperation":
            raise
        return True


def _fitting_group(f: Facts) -> dict[str, Any]:
    sizes = (size for size in range(f.group, 1, -1) if f.group % size == 0)
    return {"group": next((s for s in sizes if 4 * s * f.logits_bytes <= _WORKSPACE_BYTES), 1)}


def _row_overflows(f: Facts, parts: int = 1) -> bool:
    longest = [n for n in (f.q_len, f.kv_len) if isinstance(n, int)]
    elements = max(longest, default=0) * f.q_heads // parts * f.widest
    return elements >= tuning.current().most_ragged_elements


def _split_heads(f: Facts) -> dict[str, Any]:
    divisors = (n for n in range(2, f.q_heads) if f.q_heads % n == 0)
    parts = next((n for n in divisors if not _row_overflows(f, n)), f.q_heads)
    return {"head_parts": parts, "group": math.gcd(f.group, f.q_heads // parts)}


def _has_other_band(f: Facts) -> bool:
    """A band that does not end on the diagonal."""
    return (f.left, f.right) != (None, None) and f.right != 0


def _has_ragged_edge(f: Facts) -> bool:
    return f.q_len % 128 != 0 or f.kv_len % 128 != 0


# Until these are mended, nothing else is worth telling.
SET_UP = (
    Rule(
        "old GPU",
        lambda f: True,
        "cuDNN attention needs an Ampere (sm80) or later GPU",
        remedy="Use a newer GPU.",
        archs=range(80),
    ),
    Rule(
        "old cuDNN",
        lambda f: True,
        "cuDNN is missing, built for a later CUDA than the driver runs, or older than 9.12",
        remedy=_UPGRADE,
        fixed=(9, 12, 0),
        is_silent=True,
    ),
    Rule(
        "bad cuDNN",
        lambda f: True,
        "cuDNN 9.14.0 is known to give wrong attention results",
        remedy=_UPGRADE,
        since=(9, 14, 0),
        fixed=(9, 14, 1),
        is_silent=True,
    ),
    Rule(
        "sm120 cuDNN",
        lambda f: True,
        "attention on this GPU needs cuDNN 9.18.1",
        remedy=_UPGRADE,
        archs=_SM120,
        fixed=(9, 18, 1),
        is_silent=True,
    ),
    Rule(
        "sm107 cuDNN",
        lambda f: True,
        "attention on this GPU needs cuDNN 9.25",
        remedy=_UPGRADE,
        archs=_SM107,
        fixed=(9, 25, 0),
    ),
)

# In order: a rule sees the call as the rules above it have rewritten it.
RULES = (
    *SET_UP,
    # Types.
    Rule(
        "dtype",
        lambda f: f.dtype not in _HALF_DTYPES,
        "cuDNN takes float16 and bfloat16, and the inputs are {f.dtype}",
        remedy="Cast query, key and value to bfloat16. In flax, give the module "
        "dtype=jnp.bfloat16, or use jax_fattn.flax.make_attention_fn(compute_dtype=jnp.bfloat16).",
    ),
    Rule(
        "float32 bias",
        lambda f: f.bias_dtype == jnp.float32,
        "a float32 bias faults",
        remedy=_EARLIER_CUDNN,  # A narrower bias would spoil a forget gate.
        archs=_SM100,
        since=(9, 28, 0),
        is_silent=True,
    ),
    # Options.
    Rule(
        "negative window",
        lambda f: min(f.left or 0, f.right or 0) < 0,
        "cuDNN's window must contain the diagonal, and this one is ({f.left}, {f.right})",
        remedy=f"Pass the window {_AS_A_MASK}. A side of -1 does not mean unbounded here.",
    ),
    Rule(
        "shared dropout",
        lambda f: f.shared_dropout,
        "cuDNN cannot share one dropout mask between rows and heads",
        remedy="Give the flax module broadcast_dropout=False.",
    ),
    Rule(
        "dropout cuDNN",
        lambda f: f.dropout,
        "dropout is not reliable before cuDNN 9.14",
        remedy=_UPGRADE,
        fixed=(9, 14, 0),
        is_silent=True,
    ),
    Rule(
        "Blackwell dropout and bias",
        lambda f: f.dropout and f.dbias,
        "dropout excludes the gradient of bias, and the forward cannot know that none is wanted",
        remedy="Train without dropout, or without bias.",
        archs=_SM100,
    ),
    Rule(
        "reproducible Blackwell",
        lambda f: f.backward and f.reproducible and (f.dbias or f.dropout),
        "reproducible gradients exclude dropout and the gradient of bias",
        remedy="Drop one of them.",
        archs=_SM100,
    ),
    Rule(
        "reproducible Blackwell cuDNN",
        lambda f: f.backward and f.reproducible,
        "reproducible gradients need cuDNN 9.18.1",
        remedy=_UPGRADE,
        archs=_SM100,
        fixed=(9, 18, 1),
    ),
    Rule(
        "reproducible sm120",
        lambda f: f.backward and f.reproducible,
        "reproducible gradients are not reliable on this GPU",
        remedy="Train without reproducible=True.",
        archs=_SM120,
        is_silent=True,
    ),
    Rule(
        "small GPU soft cap",
        lambda f: f.backward and f.soft_cap,
        "the backward of a soft cap needs an sm90 or sm100 GPU",
        remedy="Train without logits_soft_cap.",
        archs=_SMALL_GPUS,
    ),
    Rule(
        "segment ids",
        lambda f: f.backward and f.segment_ids,
        "only on sm90 can the backward compare segment ids",
        remedy=f"Pass them {_AS_A_MASK}.",
        archs=(*_SMALL_GPUS, *_SM100),
        is_silent=True,  # sm100 has a plan, which has never been checked.
    ),
    Rule(
        "score modifier cuDNN",
        lambda f: f.backward and f.may_modify_scores and f.kv_len % 128 != 0,
        "with these options, the backward needs cuDNN 9.15.1 or keys in multiples of 128",
        remedy=_UPGRADE,
        fixed=(9, 15, 1),
    ),
    Rule(
        "soft cap and dbias",
        lambda f: f.soft_cap and f.dbias,
        "the gradient of bias would pass through the cap: it gets a backward of its own",
        rewrite=_to(separate_dbias=True),
        is_silent=True,
    ),
    Rule(
        "page size",
        lambda f: f.page_size is not None and f.page_size & (f.page_size - 1) != 0,
        "cuDNN's pages are a power of two long: pages of {f.page_size} are read as smaller ones",
        rewrite=lambda f: {"page_size": f.page_size and f.page_size & -f.page_size},
    ),
    Rule(
        "short table",
        lambda f: f.page_size is not None and _may_be(lambda: f.kv_len % 128 != 0),
        "cuDNN's last tile of keys would reach past the table, and give NaN: the table is widened",
        rewrite=lambda f: {"kv_len": _round_up(f.kv_len, 128)},
        is_silent=True,
    ),
    Rule(
        "paged head size",
        lambda f: f.page_size is not None and (f.qk_dim % 8 != 0 or f.v_dim % 8 != 0),
        "paged head sizes must be multiples of 8, and are {f.qk_dim} and {f.v_dim}",
        remedy="Pad the heads of the pool when you make it.",
    ),
    Rule(
        "ragged GPU",
        lambda f: f.ragged,
        "ragged sequences need an sm90 or sm100 GPU",
        remedy="Give each sequence a row of its own in attention, and pass lengths.",
        archs=_SMALL_GPUS,
        is_silent=True,
    ),
    Rule(
        "ragged cuDNN",
        lambda f: f.ragged,
        "ragged sequences need cuDNN 9.18",
        remedy=_UPGRADE,
        fixed=(9, 18, 0),
        is_silent=True,
    ),
    # Head sizes.
    Rule(
        "head size multiple",
        lambda f: f.qk_dim % 8 != 0 or f.v_dim % 8 != 0,
        "head sizes {f.qk_dim} and {f.v_dim} are padded to multiples of 8",
        rewrite=_pad_heads(8),
    ),
    Rule(
        "ragged head size multiple",
        lambda f: f.ragged and f.backward and (f.qk_dim % 16 != 0 or f.v_dim % 16 != 0),
        "a ragged workspace is only bounded for head sizes in multiples of 16: padded",
        rewrite=_pad_heads(16),
    ),
    Rule(
        "ragged 256/128",
        lambda f: f.ragged and f.backward and 192 < f.qk_dim <= 256 and 64 < f.v_dim <= 128,
        "ragged gradients are wrong for head sizes {f.qk_dim} and {f.v_dim}: value is padded",
        rewrite=_to(v_dim=256),
        archs=_SM90,
        fixed=(9, 25, 1),
        is_silent=True,
    ),
    Rule(
        "Hopper head pairs",
        lambda f: f.backward and 128 < f.widest <= 256 and 64 < f.narrowest < f.widest,
        "gradients are not reliable for head sizes {f.qk_dim} and {f.v_dim}: padded",
        rewrite=_wide_pair,
        archs=_SM90,
        fixed=(9, 19, 0),
        is_silent=True,
    ),
    Rule(
        "wide value",
        lambda f: f.qk_dim <= 128 < f.v_dim,
        "the output is wrong for head sizes {f.qk_dim} and {f.v_dim}: query and key are padded",
        rewrite=lambda f: {"qk_dim": f.v_dim},
        archs=_SM100,
        since=(9, 23, 1),
        fixed=(9, 29, 0),
        is_silent=True,
    ),
    Rule(
        "Blackwell stored logits",
        lambda f: (
            f.backward and (f.dbias or f.reproducible) and (f.qk_dim % 64 or f.v_dim % 64) > 0
        ),
        "reproducible gradients and that of bias need head sizes in multiples of 64: padded",
        rewrite=_pad_heads(64),
        archs=_SM100,
    ),
    Rule(
        "Blackwell head pairs",
        lambda f: f.backward and 128 < f.widest <= 256,
        "above 128 the backward takes only head sizes 192/128 and 256/256: padded to those",
        rewrite=_wide_pair,
        archs=_SM100,
    ),
    Rule(
        "Blackwell head size 256",
        lambda f: f.backward and f.v_dim == 256,
        "the backward for head size 256 needs cuDNN 9.23",
        remedy=_UPGRADE,
        archs=_SM100,
        fixed=(9, 23, 0),
    ),
    Rule(
        "sm107 head size 256",
        lambda f: f.backward and f.v_dim == 256,
        "on this GPU the backward for head size 256 needs cuDNN 9.26",
        remedy=_UPGRADE,
        archs=_SM107,
        fixed=(9, 26, 0),
    ),
    Rule(
        "Blackwell ragged head size 256",
        lambda f: f.backward and f.v_dim == 256 and f.ragged,
        "the ragged backward for head size 256 needs cuDNN 9.25",
        remedy=_UPGRADE,
        archs=_SM100,
        fixed=(9, 25, 0),
    ),
    Rule(
        "Blackwell head size 256 dropout",
        lambda f: f.backward and f.v_dim == 256 and f.dropout,
        "the backward for head size 256 excludes dropout",
        remedy=_SMALLER_HEADS,
        archs=_SM100,
    ),
    Rule(
        "Blackwell head size 256 masks",
        lambda f: f.backward and f.v_dim == 256 and (f.has_addend or _has_other_band(f)),
        "the backward for head size 256 excludes a bias, a mask, and a band that is not causal",
        remedy=_SMALLER_HEADS,
        archs=_SM100,
        is_silent=True,
    ),
    Rule(
        "Blackwell dbias head size",
        lambda f: f.dbias and 128 < f.widest <= 256,
        "the gradient of bias takes head sizes up to 128",
        remedy="Use smaller heads, or stop_gradient on bias.",
        archs=_SM100,
    ),
    Rule(
        "backward head size",
        lambda f: f.backward and f.widest > 256,
        "the backward takes head sizes up to 256, and these are {f.qk_dim} and {f.v_dim}",
        remedy=_SMALLER_HEADS,
    ),
    Rule(
        "small GPU backward head size",
        lambda f: f.backward and 128 < f.widest <= 256,
        "the backward takes head sizes up to 128, and these are {f.qk_dim} and {f.v_dim}",
        remedy=_SMALLER_HEADS,
        archs=_SMALL_GPUS,
    ),
    Rule(
        "forward head size",
        lambda f: not f.backward and (f.qk_dim > 576 or f.v_dim > 512),
        "the forward takes head sizes up to 576 and 512, and these are {f.qk_dim} and {f.v_dim}",
        remedy=_SMALLER_HEADS,
    ),
    # These rules are for one query.
    Rule(
        "one query, one key",
        lambda f: f.backward and f.q_len == f.kv_len == 1,
        "the backward refuses one query with one key: a query is added",
        rewrite=_to(q_len=2, padding_mask=True),
    ),
    Rule(
        "one query planner crash",
        lambda f: f.q_len == 1,
        "planning crashes for one query of one head in one row: a query is added",
        rewrite=_to(q_len=2, padding_mask=True),
        since=(9, 26, 0),
        fixed=(9, 27, 0),
        is_silent=True,
    ),
    Rule(
        "one query backward planner crash",
        lambda f: f.backward and f.q_len == 1,
        "planning the backward crashes for one query of one head in one row: a query is added",
        rewrite=_to(q_len=2, padding_mask=True),
        since=(9, 27, 0),
        is_silent=True,
    ),
    Rule(
        "Blackwell one query planner crash",
        lambda f: f.backward and f.q_len == 1,
        "planning the backward crashes for one query in one row: a query is added",
        rewrite=_to(q_len=2, padding_mask=True),
        archs=(*_SM100, *_SM110),
        fixed=(9, 13, 1),
        is_silent=True,
    ),
    Rule(
        "Blackwell decoding",
        lambda f: f.q_len == 1,
        "the kernel for one query is wrong before cuDNN 9.25.1: a query is added",
        rewrite=_to(q_len=2, padding_mask=True),
        archs=(*_SM100, *_SM110),
        since=(9, 19, 0),
        fixed=(9, 25, 1),
        spared=((9, 24, 1),),
        is_silent=True,
    ),
    Rule(
        "one ragged query",
        lambda f: f.q_len == 1 and f.ragged,
        "the results of a single ragged query are wrong or unwritten: a query is added",
        rewrite=_to(q_len=2),
        is_silent=True,
    ),
    Rule(
        "one paged query",
        lambda f: f.q_len == 1 and f.page_size is not None and f.group > 16,
        "paged decoding is wrong for groups of more than 16 heads: a query is added",
        rewrite=_to(q_len=2),
        archs=_SM100,
        since=(9, 28, 1),
        is_silent=True,
    ),
    # Padding masks.
    Rule(
        "partial tiles",
        lambda f: f.backward and not f.padding_mask and _has_ragged_edge(f),
        "very negative logits give NaN gradients in a partly filled tile: padding is masked",
        rewrite=_to(padding_mask=True),
        is_silent=True,
    ),
    Rule(
        "band with more queries",
        lambda f: (
            not f.padding_mask
            and (f.left is not None or f.bottom_right)
            and _may_be(lambda: f.q_len > f.kv_len)
        ),
        "a window or bottom-right alignment with more queries than keys needs a padding mask",
        rewrite=_to(padding_mask=True),
    ),
    Rule(
        "written padding",
        lambda f: f.padding_mask and not f.ragged and f.page_size is None and f.q_len != 1,
        "cuDNN zeroes the tokens past a length, so they are not zeroed again",
        rewrite=_to(trusts_padding=True),
        archs=_SM90,
        since=(9, 19, 0),
        fixed=(9, 28, 0),
        is_assumption=True,
    ),
    # Memory.
    Rule(
        "ragged offsets",
        lambda f: f.ragged and f.backward and _row_overflows(f),
        "ragged gradients are wrong past 2**31 elements in a row: its heads become several rows",
        rewrite=_split_heads,
        is_silent=True,
    ),
    Rule(
        "group workspace",
        lambda f: f.group > 1 and _may_be(lambda: 4 * f.group * f.logits_bytes > _WORKSPACE_BYTES),
        "the workspace for a group of {f.group} heads is too large: key and value are repeated",
        rewrite=lambda f: _fitting_group(f) if isinstance(f.logits_bytes, int) else {"group": 1},
    ),
)
