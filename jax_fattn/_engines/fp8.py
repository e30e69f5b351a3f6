"""FP8 inputs and dense FP8 caches, widened by XLA for a kernel that reads only 16 bits."""

from collections.abc import Callable
from typing import Any

from jax_fattn._engines.plan import Answer, Planner, Refusal, Request
from jax_fattn._problem.fp8 import narrowed, restored, widened

WIDENED = "the whole FP8 cache is copied"


def with_wide_inputs(plan: Planner, request: Request) -> Answer:
    """This is for what our FP8 kernel leaves. cuDNN's lose a row's small weights, and shrink it."""
    operands = request.operands
    if operands.descale is None:
        return plan(request)
    if isinstance(answer := plan(request.replace(operands=widened(operands))), Refusal):
        return answer
    return answer.then(lambda results: results._replace(out=narrowed(results.out, operands)))


def with_wide_cache(plan: Callable[[Any], Answer], request: Request) -> Answer:
    operands = request.operands
    if operands.cache_factors is None or operands.page_table is not None:
        return plan(request)
    key, value = restored(operands, operands.key, operands.value)
    wide = operands._replace(key=key, value=value, cache_factors=None)
    options = request.options.replace(value_head_size=None)  # Their factors may differ.
    if isinstance(answer := plan(request.replace(operands=wide, options=options)), Refusal):
        return answer
    text = f"{WIDENED} to {key.dtype}"
    return answer.replace(rewrites=(text, *answer.rewrites))
