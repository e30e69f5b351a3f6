"""Makes one canonical problem of the options that all front ends share."""

from typing import Any, get_args

from jax_fattn._api import arguments, scales
from jax_fattn._api.mods import with_mods
from jax_fattn._api.score import checked_score
from jax_fattn._engines.plan import Engine
from jax_fattn._problem import Operands, Options


def canonical(
    operands: Operands,
    *,
    scale: Any = None,
    is_causal: Any = False,
    local_window_size: Any = None,
    causal_alignment: Any = "top_left",
    alibi_slopes: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    shared_dropout: bool = False,
    reproducible: Any = False,
    return_max_logits: Any = False,
    implementation: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    is_self_attention: bool = False,
    ranks: int = 1,
    **score_options: Any,
) -> tuple[Operands, Options]:
    left, right = band(local_window_size, is_causal)
    alignment = arguments.choice("causal_alignment", causal_alignment, ("top_left", "bottom_right"))
    score = checked_score(operands.query.dtype, **score_options)
    if rate := arguments.dropout_rate(dropout_rate):
        seeds = arguments.dropout_seeds(dropout_rng, operands.query, shared_dropout)
        operands = operands._replace(seeds=seeds)

    if alibi_slopes is not None:
        operands = operands._replace(slopes=arguments.slopes(alibi_slopes, operands))
    is_square = operands.q_len == operands.kv_len and operands.spans is None
    alignments_differ = not is_square or operands.has_lengths

    kernel_scale, operands = scales.scale(scale, operands)
    options = Options(
        scale=kernel_scale,
        left=left,
        right=right,
        bottom_right=alignment == "bottom_right",
        counts_from_end=alibi_slopes is not None
        and alignment == "bottom_right"
        and alignments_differ,
        score=score,
        dropout_rate=rate,
        shared_dropout=shared_dropout and rate > 0,
        reproducible=arguments.flag("reproducible", reproducible),
        return_max_logits=arguments.flag("return_max_logits", return_max_logits),
        implementation=arguments.choice(
            "implementation", implementation, (None, *get_args(Engine))
        ),
    )
    operands, options = with_mods(operands, options, score_mod, mask_mod, is_self_attention, ranks)
    return operands, simplify_band(operands, options)


def band(local_window_size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    left, right = arguments.window(local_window_size)
    return left, min(right or 0, 0) if arguments.flag("is_causal", is_causal) else right


def simplify_band(operands: Operands, options: Options) -> Options:
    """Prefers top-left alignment, which more kernels take, and opens sides that hide nothing."""
    q_len, kv_len = operands.q_len, operands.kv_len
    left, right, bottom_right = options.left, options.right, options.bottom_right
    # A reproducible sequence's program must not depend on the longest query beside it.
    is_kept = options.reproducible and operands.page_table is not None
    if isinstance(q_len, int) and isinstance(kv_len, int) and not is_kept:
        furthest_left, furthest_right = (kv_len, q_len) if bottom_right else (q_len, kv_len)
        left = None if left is None or left >= furthest_left - 1 else left
        right = None if right is None or right >= furthest_right - 1 else right
        if bottom_right and not operands.has_lengths and operands.spans is None:
            offset = kv_len - q_len
            if (left is None or left >= offset) and (right is None or right >= -offset):
                left = None if left is None else left - offset
                right = None if right is None else right + offset
                bottom_right = False
    has_band = left is not None or right is not None
    return options.replace(left=left, right=right, bottom_right=bottom_right and has_band)
