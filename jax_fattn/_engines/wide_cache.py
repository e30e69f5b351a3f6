"""A dense FP8 cache, widened by XLA for a kernel that reads only the query's dtype."""

from jax_fattn._engines.plan import Answer, Planner, Refusal, Request
from jax_fattn._problem.fp8 import restored

WIDENED = "the whole FP8 cache is copied"


def with_wide_cache(plan: Planner, request: Request) -> Answer:
    operands = request.operands
    if operands.cache_factors is None:
        return plan(request)
    key, value = restored(operands, operands.key, operands.value)
    wide = operands._replace(key=key, value=value, cache_factors=None)
    if isinstance(answer := plan(request.replace(operands=wide)), Refusal):
        return answer
    text = f"{WIDENED} to {key.dtype}"
    return answer.replace(rewrites=(text, *answer.rewrites))
