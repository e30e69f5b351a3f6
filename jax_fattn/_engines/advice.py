"""The plans that are several times slower than another, and the argument that avoids each."""

import dataclasses
from collections.abc import Iterator

from jax_fattn._engines.choose import choose
from jax_fattn._engines.cudnn.review import judge, review
from jax_fattn._engines.hopper.portable import is_exact
from jax_fattn._engines.plan import Answer, Plan, Request
from jax_fattn._engines.wide_cache import WIDENED
from jax_fattn._problem import FP8_DTYPES

_DENSE_ON_CUDNN = {
    "bias": "a bias",
    "mask": "a mask, unless it finds causality, padding or packing in it",
    "mask_bits": "a mask, unless it finds causality, padding or packing in it",
    "key_ranges": "key_ranges",
    "block_mask": "block_mask",
    "kv_segment_ids": "kv_segment_ids",
    "window": "a traced local_window_size",
}


def advice_on(request: Request, answer: Answer, has_compact_mask: bool) -> Iterator[str]:
    """`has_compact_mask` speaks of the user's call, since splitting its tokens may add one.

    A fallback needs no advice: its reasons have their remedies.
    """
    if not isinstance(answer, Plan) or answer.engine == "xla":
        return
    operands = request.operands
    if operands.query.dtype == "float32":
        yield (
            "float32 takes several times as long as 16 bits. Cast query, key and value to "
            "bfloat16, or in flax set dtype or compute_dtype."
        )
        if is_exact(request):
            yield 'This precision takes three products for each. Use the precision "default".'
    if answer.engine == "hopper":
        if any(text.startswith(WIDENED) for text in answer.rewrites):
            yield "Each call widens the whole FP8 cache. Pass lengths in place of a mask or a bias."
        return
    costs = list(_costs_on_cudnn(request, has_compact_mask))
    is_packed = operands.segment_ids is not None
    freed = request.replace(options=request.options.replace(implementation=None))
    slower = "cuDNN takes several times as long as the Hopper engine."
    if getattr(choose(freed), "engine", None) == "hopper":
        yield from [f"{slower} Leave implementation out."] * bool(costs or is_packed)
    elif (
        costs and operands.query.dtype in FP8_DTYPES and getattr(request.hardware, "arch", 0) == 90
    ):
        yield f"{slower} Cast query, key and value to bfloat16."
    else:
        yield from costs


def _costs_on_cudnn(request: Request, has_compact_mask: bool) -> Iterator[str]:
    operands, options = request.operands, request.options
    assert request.hardware is not None
    as_ragged = dataclasses.replace(judge(request).facts, ragged=True, segment_ids=False)
    skips_by_ids = "ragged GPU" not in dict(review(as_ragged, request.hardware).refusals)
    dense = [x for name, x in _DENSE_ON_CUDNN.items() if getattr(operands, name) is not None]
    if operands.has_compact_mask and not has_compact_mask:
        if operands.chunk_starts is None:
            yield (
                "With its tokens split like this, cuDNN gets a mask of all pairs. Call "
                'context_parallel_attention with strategy="all_to_all".'
            )
    elif dense:
        yield (
            f"cuDNN takes three times as long or more with {' or '.join(dense)}. If is_causal, a "
            f"static local_window_size{', segment_ids' * skips_by_ids} or lengths can say the "
            "same, pass that instead."
        )
    elif operands.segment_ids is not None and not skips_by_ids:
        yield (
            "On this GPU cuDNN skips no tile for segment_ids. Give each document a row of its own, "
            "and pass lengths."
        )
    elif operands.segment_ids is not None:
        obstacles = {
            "reproducible=True": options.reproducible,
            "a bottom-right band": options.bottom_right,
            "alibi_slopes": operands.slopes is not None,
        }
        for obstacle in filter(obstacles.__getitem__, obstacles):
            yield f"cuDNN skips no tile for segment_ids beside {obstacle}. Do without one of them."
    if options.return_max_logits:
        yield "XLA computes the logits again. Pass return_max_logits only in steps that use it."
    if operands.page_table is not None and options.reproducible:
        yield "cuDNN runs a reproducible paged call row by row. Pass reproducible=False."
    if options.value_head_size is not None:
        yield "With value_head_size, each call copies all the values. Pass value_pages instead."
    if operands.cache_factors is not None:
        yield "Each call widens the whole FP8 cache. Keep key and value in the query's dtype."
