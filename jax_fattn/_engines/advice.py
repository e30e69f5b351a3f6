"""The plans that are several times slower than another, and the argument that avoids each."""

from collections.abc import Iterator

from jax_fattn._engines.choose import choose
from jax_fattn._engines.hopper.portable import is_exact
from jax_fattn._engines.plan import Answer, Plan, Request

_DENSE_ON_CUDNN = {
    "bias": "a bias",
    "slopes": "alibi_slopes",
    "mask": "a mask in which it finds no structure",
    "mask_bits": "a mask in which it finds no structure",
    "key_ranges": "key_ranges",
    "block_mask": "block_mask",
    "kv_segment_ids": "kv_segment_ids",
    "window": "a traced local_window_size",
}


def advice_on(request: Request, answer: Answer) -> Iterator[str]:
    """A fallback needs none, since its reasons have their remedies."""
    if not isinstance(answer, Plan) or answer.engine == "xla":
        return
    if request.operands.query.dtype == "float32":
        yield (
            "float32 takes several times as long as 16 bits. Cast query, key and value to "
            "bfloat16, or in flax set dtype or compute_dtype."
        )
        if is_exact(request):
            yield 'This precision takes three products for each. Use the precision "default".'
    if answer.engine == "hopper":
        return
    costs = list(_costs_on_cudnn(request))
    freed = request.replace(options=request.options.replace(implementation=None))
    if getattr(choose(freed), "engine", None) != "hopper":
        yield from costs
    elif costs or request.operands.segment_ids is not None:
        yield "cuDNN takes several times as long as the Hopper engine. Leave implementation out."


def _costs_on_cudnn(request: Request) -> Iterator[str]:
    operands, options = request.operands, request.options
    if dense := [x for name, x in _DENSE_ON_CUDNN.items() if getattr(operands, name) is not None]:
        yield (
            f"cuDNN takes three times as long or more with {' or '.join(dense)}. If is_causal, a "
            "static local_window_size, lengths or segment_ids can say the same, pass that instead."
        )
    if operands.segment_ids is not None and (options.reproducible or options.bottom_right):
        obstacle = "reproducible=True" if options.reproducible else "a bottom-right band"
        yield f"cuDNN skips no tile for segment_ids beside {obstacle}. Do without one of them."
    if options.return_max_logits:
        yield "XLA computes the logits again. Pass return_max_logits only in steps that use it."
    if operands.page_table is not None and options.reproducible:
        yield "cuDNN runs a reproducible paged call row by row. Pass reproducible=False."
    if options.value_head_size is not None:
        yield "With value_head_size, each call copies all the values. Pass value_pages instead."
    if operands.cache_factors is not None:
        yield "Each call widens the whole FP8 cache. Keep key and value in the query's dtype."
