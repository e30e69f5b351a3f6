"""Score functions with a learned table, written so that JAX and FlexAttention can both run them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from benchmarks.harness.masks import Shape


@dataclasses.dataclass(frozen=True)
class Score:
    name: str
    description: str
    # It gets jax.numpy or torch, the table, the logit, and the row, head, query and key.
    rule: Callable[[Any, Any, Any, Any, Any, Any, Any], Any]
    table_shape: Callable[[Shape], tuple[int, ...]]


def relative(reach: int) -> Score:
    return Score(
        "relative",
        f"a table of the distance, up to {reach}",
        lambda xp, table, s, b, h, q, k: s + table[h, xp.clip(k - q, -reach, reach) + reach],
        lambda shape: (shape[1], 2 * reach + 1),
    )


def grid(side: int) -> Score:
    def rule(_: Any, table: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return s + table[h, q // side - k // side + side - 1, q % side - k % side + side - 1]

    description = f"a table of the offsets on a grid of {side} x {side}"
    return Score("grid", description, rule, lambda shape: (shape[1], 2 * side - 1, 2 * side - 1))


FORGETTING = Score(
    "forgetting",
    "`c[b, h, q] - c[b, h, k]`",
    lambda xp, c, s, b, h, q, k: s + c[b, h, q] - c[b, h, k],
    lambda shape: shape,
)
SLOPES = Score(
    "slopes",
    "a slope for each head",
    lambda xp, slope, s, b, h, q, k: s - xp.abs(slope[h]) / 256 * xp.abs(q - k),
    lambda shape: shape[1:2],
)
TEMPERATURE = Score(
    "temperature",
    "a temperature for each head",
    lambda xp, t, s, b, h, q, k: s * xp.exp(t[h] / 4),
    lambda shape: shape[1:2],
)
SQUASHED = Score(
    "squashed",
    "`20 * tanh(logit * t[h])`",
    lambda xp, t, s, b, h, q, k: 20 * xp.tanh(s * (xp.exp(t[h] / 4) / 20)),
    lambda shape: shape[1:2],
)
