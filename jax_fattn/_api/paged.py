"""`paged_attention`: decoding over a key/value cache that is kept in pages."""

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fattn._api import arguments, pitfalls
from jax_fattn._api.attention import Integers, Window
from jax_fattn._api.canonical import canonical
from jax_fattn._problem import Implementation, Operands
from jax_fattn._transforms.core import attend
from jax_fattn._transforms.gradients import without_gradient


def paged_attention(
    query: Annotated[ArrayLike, "B T N D"],
    key_pages: Annotated[ArrayLike, "pages page_size K D"],
    value_pages: Annotated[ArrayLike, "pages page_size K Dv"],
    page_table: Annotated[ArrayLike, "B pages_per_sequence"],
    key_value_seq_lengths: Annotated[Integers, "B"],
    *,
    is_causal: bool = True,
    query_seq_lengths: Annotated[Integers, "B"] = None,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    logits_soft_cap: float | None = None,
    sinks: Annotated[ArrayLike, "N"] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
) -> Any:
    """Attention of each sequence's newest tokens over its pages of a shared pool. Forward only.

    The keyword arguments are those of `attention`, with bottom-right alignment.

    Args:
      query: `[B, T, N, D]`, the last `T` tokens of each sequence. A row with a shorter
        `query_seq_lengths` has its tokens first and padding after them.
      key_pages: `[pages, page_size, K, D]`.
      value_pages: `[pages, page_size, K, Dv]`.
      page_table: `[B, pages_per_sequence]` integers. Entries past a sequence's length may hold
        anything. A traced entry outside the pool cannot be checked, and is clamped into it.
      key_value_seq_lengths: `[B]` integers, which count the new tokens too. One beyond the table
        is clamped to it, with a warning unless it is traced.

    Returns:
      The output `[B, T, N, Dv]`, or with it the float32 residual `[B, T, N]`.
    """
    names = ("query", "key_pages", "value_pages")
    query, key, value = arguments.query_key_value(query, key_pages, value_pages, names)
    arguments.refuse_fp8("paged_attention", query)
    if query.ndim != 4 or key.ndim != 4:
        raise ValueError(
            f"query {query.shape} must be [batch, tokens, heads, head size], and key_pages "
            f"{key.shape} must be [pages, page size, heads, head size]."
        )
    batch, (pages, page_size) = query.shape[:1], key.shape[:2]
    table = arguments.integers("page_table", page_table)
    if table.ndim != 2 or table.shape[:1] != batch:
        raise ValueError(
            f"page_table has shape {table.shape}, but must be [{batch[0]}, pages per sequence]."
        )
    if key_value_seq_lengths is None:
        raise ValueError("key_value_seq_lengths is needed: it says which pages are in use.")
    kv_lengths = arguments.lengths("key_value_seq_lengths", key_value_seq_lengths, batch)
    if arguments.is_readable(key_value_seq_lengths):
        lengths = np.asarray(key_value_seq_lengths)
        pitfalls.check_paged_lengths(lengths, table.shape[1], page_size)
        if arguments.is_readable(table):
            _check_pages(np.asarray(table), lengths, pages, page_size)

    assert kv_lengths is not None
    table = jnp.clip(arguments.saturate_to_int32(table), 0, pages - 1)
    # cuDNN reads whole tiles, so unused entries must name a page that is sure to be finite.
    is_used = jnp.arange(table.shape[1])[None] * page_size < kv_lengths[:, None]
    operands = Operands(
        query,
        key,
        value,
        q_lengths=arguments.lengths("query_seq_lengths", query_seq_lengths, batch),
        kv_lengths=kv_lengths,
        page_table=jnp.where(is_used, table, table[:, :1]),
    )
    operands, options = canonical(
        operands,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        causal_alignment="bottom_right",
        logits_soft_cap=logits_soft_cap,
        implementation=implementation,
    )
    operands, sinks = without_gradient(
        (operands, arguments.sinks(sinks, operands.q_heads)),
        "paged_attention has no gradient. To train, gather the pages and call attention.",
    )
    return attend(operands, sinks, options, arguments.flag("return_residual", return_residual))


def _check_pages(table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int) -> None:
    is_used = np.arange(table.shape[1]) * page_size < lengths.reshape(-1, 1)
    if len(outside := np.argwhere(is_used & ((table < 0) | (table >= pages)))):
        row, column = outside[0]
        raise ValueError(
            f"page_table[{row}, {column}] is {table[row, column]}, but the pool has {pages} pages. "
            "Only entries past a sequence's length may lie outside it."
        )
