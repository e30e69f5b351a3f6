"""The score functions of benchmarks/harness/scores.py in FlashAttention-4's language.

It gives a table no gradient, and so does less than the others in training.
"""

from typing import Any

import cutlass
import torch
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa

from benchmarks.harness.scores import Score


def _entry(x: Any) -> Any:
    return scalar_to_ssa(x, cutlass.Float32)


def options_for(score: Score, table: torch.Tensor) -> dict[str, Any]:
    """What depends on the head alone is computed beforehand. Indices are vectors of one entry."""
    last = table.shape[-1] - 1

    def relative(s: Any, b: Any, h: Any, q: Any, k: Any, t: Any) -> Any:
        return s + _entry(t[h, cutlass.min(cutlass.max(k - q + last // 2, 0), last)])

    def grid(s: Any, b: Any, h: Any, q: Any, k: Any, t: Any) -> Any:
        side = last // 2 + 1
        return s + _entry(t[h, q // side - k // side + side - 1, q % side - k % side + side - 1])

    def slopes(s: Any, b: Any, h: Any, q: Any, k: Any, t: Any) -> Any:
        return s - _entry(t[h] * cutlass.Float32(cutlass.max(q - k, k - q)))

    def squashed(s: Any, h: Any, t: Any) -> Any:
        return cute.math.tanh(s * _entry(t[h] * 0.05), fastmath=True)

    heat = torch.exp(table / 4)
    forward, derivative, given = {
        "relative": (relative, None, table),
        "grid": (grid, None, table),
        "forgetting": (lambda s, b, h, q, k, t: s + _entry(t[b, h, q] - t[b, h, k]), None, table),
        "slopes": (slopes, None, table.abs() / 256),
        "temperature": (
            lambda s, b, h, q, k, t: s * _entry(t[h]),
            lambda s, h, t: _entry(t[h]),
            heat,
        ),
        "squashed": (
            lambda s, b, h, q, k, t: 20.0 * squashed(s, h, t),
            lambda s, h, t: (1.0 - (y := squashed(s, h, t)) * y) * _entry(t[h]),
            heat,
        ),
    }[score.name]

    def score_mod(
        s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        return forward(s, b[0], h[0], q_idx[0], kv_idx[0], aux_tensors[0])

    def score_mod_bwd(
        grad: Any,
        s: Any,
        b: Any,
        h: Any,
        q_idx: Any,
        kv_idx: Any,
        seqlen_info: Any,
        aux_tensors: Any,
    ) -> Any:
        return grad if derivative is None else grad * derivative(s, h[0], aux_tensors[0])

    return {"score_mod": score_mod, "score_mod_bwd": score_mod_bwd, "aux_tensors": [given]}
