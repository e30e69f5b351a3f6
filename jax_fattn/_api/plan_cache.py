"""The cache of compiled cuDNN plans."""

from typing import NamedTuple

from jax_fattn._ffi import native


class PlanCacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


def plan_cache_info() -> PlanCacheInfo:
    """Counts lookups of cuDNN plans in this process. Each miss built a plan.

    `maxsize` is 512 for each device that has run one.
    """
    return PlanCacheInfo(*native.plan_cache_info())


def clear_plan_cache() -> None:
    """Frees the plans and resets the counts. It is safe while calls are running."""
    native.clear_plan_cache()
