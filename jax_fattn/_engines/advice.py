"""The plans that are several times slower than another, and the argument that avoids each.

Advice is tried before it is given: the engines are asked about the call that would follow it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_fattn._engines.choose import choose
from jax_fattn._engines.fp8 import WIDENED
from jax_fattn._engines.native.request import is_exact
from jax_fattn._engines.plan import OWN_ENGINES, Answer, Plan, Request

_DENSE_ON_CUDNN = {
    "bias": "a bias",
    "mask": "a mask, unless it finds causality, padding or packing in it",
    "mask_bits": "a mask, unless it finds causality, padding or packing in it",
    "key_ranges": "key_ranges",
    "block_mask": "block_mask",
    "mask_mod": "mask_mod",
    "kv_segment_ids": "kv_segment_ids",
    "window": "a traced local_window_size",
}
_SLOWER_THAN_OURS = "cuDNN takes several times as long as our own kernels."


class Usage(NamedTuple):
    """Facts of the user's call, of which a request may be only a part."""

    has_compact_mask: bool  # Splitting its tokens may add one.
    is_packed_ring: bool
    is_trained: bool = False


class _Tip(NamedTuple):
    text: str
    followed: Request


def advice_on(request: Request, answer: Answer, usage: Usage) -> list[str]:
    """Advises on a forward. A fallback needs no advice: its reasons have their remedies."""
    if not isinstance(answer, Plan) or answer.engine == "xla":
        return []
    tips = list(_tips_on_float32(request))
    if answer.engine in OWN_ENGINES:
        tips += _tips_on_our_kernels(request, answer, usage)
    else:
        tips += _ours_instead(request, list(_tips_on_cudnn(request, usage)))
    return [text for text, followed in tips if _leaves_no_more_to_xla(followed, request, usage)]


def _leaves_no_more_to_xla(followed: Request, given: Request, usage: Usage) -> bool:
    def is_fused(request: Request) -> bool:
        return getattr(choose(request), "engine", "xla") != "xla"

    if not is_fused(followed):
        return False
    return not usage.is_trained or is_fused(followed.as_backward()) >= is_fused(given.as_backward())


def _with(request: Request, **changes: Any) -> Request:
    """Each change is of an operand or an option."""
    arrays = {name: changes.pop(name) for name in request.operands._fields if name in changes}
    return request.replace(
        operands=request.operands._replace(**arrays), options=request.options.replace(**changes)
    )


def _cast(request: Request, dtype: Any) -> Request:
    query, key, value = (x.astype(dtype) for x in request.operands[:3])
    return _with(request, query=query, key=key, value=value, descale=None, cache_factors=None)


def _without_dense_forms(request: Request) -> Request:
    others = ["mask_form", "chunk_starts", "block_size"]
    others += ["segment_ids"] * (request.operands.kv_segment_ids is not None)
    return _with(request, **dict.fromkeys([*_DENSE_ON_CUDNN, *others]))


def _packed(request: Request) -> Request:
    """The call as self-attention, which ids without `kv_segment_ids` are."""
    query, key, value = request.operands[:3]
    key, value = (jnp.zeros((*query.shape[:-2], *x.shape[-2:]), x.dtype) for x in (key, value))
    return _with(request, key=key, value=value, segment_ids=jnp.zeros(query.shape[:-2], jnp.int32))


def _skips_by_ids(packed: Request) -> bool:
    """Whether cuDNN has a ragged kernel for them, beside its masked one."""
    return getattr(choose(packed), "has_variants", False)


def _widens_cache(answer: Answer) -> bool:
    return isinstance(answer, Plan) and any(x.startswith(WIDENED) for x in answer.rewrites)


def _tips_on_float32(request: Request) -> Iterator[_Tip]:
    if request.operands.query.dtype != jnp.float32:
        return
    text = (
        "float32 takes several times as long as 16 bits. Cast query, key and value to bfloat16, or "
        "in flax set dtype or compute_dtype."
    )
    # A B200 may give 16 bits to cuDNN, which may skip none of the tiles that we do.
    narrow = _cast(request, jnp.bfloat16)
    if getattr(choose(narrow), "engine", None) in OWN_ENGINES or not _is_dense_to_cudnn(narrow):
        yield _Tip(text, narrow)
    if is_exact(request):
        text = 'This precision takes three products for each. Use the precision "default".'
        yield _Tip(text, _with(request, precision=None))


def _is_dense_to_cudnn(request: Request) -> bool:
    operands = request.operands
    if operands.segment_ids is not None and not _skips_by_ids(request):
        return True
    return operands.slopes is not None or bool(_dense_forms(request))


def _dense_forms(request: Request) -> list[str]:
    return [x for name, x in _DENSE_ON_CUDNN.items() if getattr(request.operands, name) is not None]


def _tips_on_our_kernels(request: Request, answer: Plan, usage: Usage) -> Iterator[_Tip]:
    if usage.is_packed_ring:
        text = (
            "Short documents take several times as long on a ring, whose every step passes over "
            'all the queries. Pass strategy="all_gather".'
        )
        yield _Tip(text, request)
    if not _widens_cache(answer):
        return
    text, unmasked = "Each call widens the whole FP8 cache.", _without_dense_forms(request)
    if _widens_cache(choose(unmasked)):
        wide = _cast(request, request.operands.query.dtype)
        yield _Tip(f"{text} Keep key and value in the query's dtype.", wide)
    else:
        yield _Tip(f"{text} Pass lengths in place of a mask or a bias.", unmasked)


def _ours_instead(request: Request, tips: list[_Tip]) -> list[_Tip]:
    """One change that makes all of cuDNN's tips needless, where there is one."""
    operands, options = request.operands, request.options
    # For these, cuDNN needs a copy, a second pass, or a call for each row.
    is_paged = operands.page_table is not None
    extras = (operands.segment_ids, operands.cache_factors, *[options.value_head_size] * is_paged)
    goes_by_row = is_paged and options.reproducible
    if not (tips or options.return_max_logits or goes_by_row or any(x is not None for x in extras)):
        return []
    freed = _with(request, implementation=None)
    if getattr(choose(freed), "engine", None) in OWN_ENGINES:
        return [_Tip(f"{_SLOWER_THAN_OURS} Leave implementation out.", freed)]
    return tips


def _tips_on_cudnn(request: Request, usage: Usage) -> Iterator[_Tip]:
    operands = request.operands
    if operands.has_compact_mask and not usage.has_compact_mask:
        yield from _tips_on_split_tokens(request)
    elif _dense_forms(request):
        yield _tip_on_dense_forms(request, usage)
    elif operands.segment_ids is not None and not _skips_by_ids(request):
        yield from _tips_on_dense_ids(request)


def _tips_on_split_tokens(request: Request) -> Iterator[_Tip]:
    operands = request.operands
    if operands.chunk_starts is not None:
        return
    whole = _with(request, key_ranges=None, kv_segment_ids=None)
    if operands.segment_ids is not None and not _skips_by_ids(whole := _packed(whole)):
        return
    text = (
        "With its tokens split like this, cuDNN gets a mask of all pairs. Call "
        'context_parallel_attention with strategy="all_to_all".'
    )
    yield _Tip(text, whole)


def _tip_on_dense_forms(request: Request, usage: Usage) -> _Tip:
    plain = _without_dense_forms(request)
    packed = _packed(plain)
    ids_will_do = _skips_by_ids(packed) and _leaves_no_more_to_xla(packed, request, usage)
    text = (
        f"cuDNN takes three times as long or more with {' or '.join(_dense_forms(request))}. If "
        f"is_causal, a static local_window_size{', segment_ids' * ids_will_do} or lengths can say "
        "the same, pass that instead."
    )
    return _Tip(text, plain)


def _tips_on_dense_ids(request: Request) -> Iterator[_Tip]:
    operands, options = request.operands, request.options
    obstacles = {
        "reproducible=True": options.reproducible,
        "a bottom-right band": options.bottom_right,
        "alibi_slopes": operands.slopes is not None,
    }
    unhindered = _with(
        request, reproducible=False, bottom_right=False, slopes=None, counts_from_end=False
    )
    if _skips_by_ids(unhindered):
        beside = " and ".join(filter(obstacles.__getitem__, obstacles))
        text = f"cuDNN skips no tile for segment_ids beside {beside}. Do without that."
        yield _Tip(text, unhindered)
    else:
        text = (
            "Here cuDNN skips no tile for segment_ids. Give each document a row of its own, and "
            "pass lengths."
        )
        yield _Tip(text, _with(request, segment_ids=None))
