"""Checks the arguments that make a `Score`."""

from typing import Any

import jax.numpy as jnp

from jax_fattn._api.arguments import multiplier
from jax_fattn._problem import accumulator_dtype
from jax_fattn._problem.score import Score


def checked_score(dtype: Any, *, logits_soft_cap: Any = None) -> Score:
    return Score(logits_soft_cap=_soft_cap(logits_soft_cap, dtype))


def _soft_cap(x: Any, dtype: Any) -> float | None:
    if x is None:
        return None
    name, limits = "logits_soft_cap", jnp.finfo(accumulator_dtype(dtype))
    if (cap := multiplier(name, x, dtype, "Pass None for no cap.")) <= 0:
        raise ValueError(f"{name} must be positive, or None for no cap, but is {cap}.")
    if cap < float(limits.tiny):
        raise ValueError(
            f"{name} is {cap:g}, which is too small for {limits.dtype}. Pass a larger one, or None "
            "for no cap."
        )
    # Divided by a larger one, ordinary logits would underflow to zero. It caps none of them.
    return cap if cap * float(limits.tiny) < float(limits.eps) else None
