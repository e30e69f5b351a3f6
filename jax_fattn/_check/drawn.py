"""Seeded random shapes and mixes of options."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fattn._check.case import Case, packing


def drawn_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def maybe(value: Any, chance: float = 0.25) -> Any:
        return value if rng.random() < chance else None

    def length() -> int:
        return int(pick(1, 2, 64, 128, 256, *rng.integers(1, 300, 5)))

    def cut(total: int, parts: int) -> list[int]:
        return np.diff(np.sort(rng.integers(0, total + 1, parts)), prepend=0).tolist()

    batch, kv_heads = pick((), (1,), (2,), (3,), (2, 2)), pick(1, 2, 3)
    q_len, size = length(), pick(8, 20, 32, 64, 64, 72, 96, 128, 128, 192, 256)
    kv_len, layout = pick(q_len, length()), pick("dense", "dense", "dense", "packed", "ragged")
    case = Case(
        f"random {seed}",
        batch,
        (q_len, kv_len),
        (kv_heads * pick(1, 1, 2, 4), kv_heads),
        (size, pick(size, size, 16, 64, 128, 256)),
        pick(jnp.bfloat16, jnp.float16),
        causal=pick(False, True),
        window=maybe((pick(None, 0, length()), pick(None, 0, length()))),
        bottom_right=pick(False, False, True),
        cap=maybe(4.0),
        sinks=pick(False, False, False, True),
        dropout=maybe(0.25, 0.15) or 0.0,
        residual=pick(False, False, False, True),
        reproducible=pick(False, False, False, True),
        max_logits=seed % 5 == 2,
        traces_scale=seed % 11 < 2,
    )
    if seed % 7 == 3 and layout != "ragged":
        case = dataclasses.replace(case, alibi=case.heads[:1], trains_alibi=seed % 2 == 0)
    if layout == "ragged":
        parts = pick(1, 3, 9)
        return dataclasses.replace(case, batch=(), ragged=(cut(q_len, parts), cut(kv_len, parts)))
    if layout == "packed":
        ids = packing(*(cut(q_len, 4) for _ in np.ndindex(batch)), tokens=q_len)
        ids = pick(ids, ids, rng.permuted(ids, axis=-1)).reshape(*batch, q_len)
        case = dataclasses.replace(case, lengths=(q_len, q_len), ids=ids)

    def logits_shape() -> tuple[int, ...]:
        return tuple(pick(n, n, 1) for n in (*batch, case.heads[0], *case.lengths))

    return dataclasses.replace(
        case,
        q_lengths=maybe(rng.integers(0, q_len + 1, batch)),
        kv_lengths=maybe(rng.integers(0, case.lengths[1] + 1, batch)),
        bias=maybe(logits_shape()),
        bias_dtype=maybe(jnp.float32),
        mask=maybe(logits_shape()),
    )
