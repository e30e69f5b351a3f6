"""`ragged_attention`: sequences laid end to end, with no batch dimension."""

from typing import Annotated, Any, Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_fattn._api import arguments
from jax_fattn._api.canonical import canonical
from jax_fattn._api.keywords import Alignment, Integers, MaskMod, RaggedKeywords, ScoreMod, Window
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem import Operands
from jax_fattn._transforms.core import attend


@overload
def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_kv: Integers = None,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    **keywords: Unpack[RaggedKeywords],
) -> Array: ...
@overload
def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_kv: Integers = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    **keywords: Unpack[RaggedKeywords],
) -> tuple[Array, Array]: ...
@overload
def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_kv: Integers = None,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[True],
    **keywords: Unpack[RaggedKeywords],
) -> tuple[Array, Array]: ...
@overload
def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_kv: Integers = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **keywords: Unpack[RaggedKeywords],
) -> tuple[Array, Array, Array]: ...
@overload
def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_kv: Integers = None,
    *,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **keywords: Unpack[RaggedKeywords],
) -> Any: ...
def ragged_attention(
    query: Annotated[ArrayLike, "total_q N D"],
    key: Annotated[ArrayLike, "total_kv K D"],
    value: Annotated[ArrayLike, "total_kv K Dv"] | None,
    cu_seqlens_q: Annotated[Integers, "sequences+1"],
    cu_seqlens_kv: Annotated[Integers, "sequences+1"] = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    causal_alignment: Alignment = "top_left",
    logits_soft_cap: float | None = None,
    sinks: Annotated[ArrayLike, "N"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    alibi_slopes: Annotated[ArrayLike, "N"] | None = None,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    value_head_size: int | None = None,
) -> Any:
    """Attention within each of several sequences that are laid end to end.

    The keyword arguments are those of `attention`, applied within each sequence. For
    `score_mod` and `mask_mod`, `batch` is the sequence, and the tokens count from its start.

    Args:
      query: `[total_q, N, D]`.
      key: `[total_kv, K, D]`.
      value: `[total_kv, K, Dv]`, or None with `value_head_size`.
      cu_seqlens_q: `[sequences + 1]` integers that start at 0 and never fall. Sequence `i` has the
        queries from entry `i` up to entry `i + 1`; those after the last entry are padding. Traced
        values cannot be checked: each is clamped to the buffer and raised to the one before it.
      cu_seqlens_kv: the same for keys and values. The default is `cu_seqlens_q`.

    Returns:
      The output `[total_q, N, Dv]`, then if asked for the float32 residual `[total_q, N]`, and
      the max logits of all sequences together, `[N]`.
    """
    query, key, value, value_size = arguments.query_key_shared_value(
        query, key, value, value_head_size
    )
    arguments.refuse_fp8("ragged_attention", query)
    if query.ndim != 3 or key.ndim != 3:
        raise ValueError(
            f"query {query.shape} and key {key.shape} must be [tokens, heads, head size]. "
            "For a batch of packed rows, use attention with segment_ids."
        )
    q_bounds = arguments.boundaries("cu_seqlens_q", cu_seqlens_q, query.shape[0], "queries")
    if cu_seqlens_kv is None:
        kv_bounds = arguments.boundaries("cu_seqlens_q", cu_seqlens_q, key.shape[0], "keys")
    else:
        kv_bounds = arguments.boundaries("cu_seqlens_kv", cu_seqlens_kv, key.shape[0], "keys")
    if q_bounds.shape != kv_bounds.shape:
        raise ValueError(
            f"cu_seqlens_q {q_bounds.shape} and cu_seqlens_kv {kv_bounds.shape} must describe the "
            "same number of sequences."
        )
    if q_bounds.shape == (1,):
        q_bounds, kv_bounds = jnp.repeat(q_bounds, 2), jnp.repeat(kv_bounds, 2)
    spans = jnp.stack([q_bounds[:-1], jnp.diff(q_bounds), kv_bounds[:-1], jnp.diff(kv_bounds)], -1)

    is_self_attention = cu_seqlens_kv is None and query.shape[0] == key.shape[0]
    operands, options = canonical(
        Operands(query, key, value, spans=spans),
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        causal_alignment=causal_alignment,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        reproducible=reproducible,
        implementation=implementation,
        return_max_logits=return_max_logits,
        is_self_attention=is_self_attention,
    )
    if is_self_attention:
        options = options.replace(bottom_right=False)  # Equal lengths: the alignments agree.
    options = options.replace(value_head_size=value_size)
    sinks = arguments.sinks(sinks, operands.q_heads)
    return attend(operands, sinks, options, arguments.flag("return_residual", return_residual))
