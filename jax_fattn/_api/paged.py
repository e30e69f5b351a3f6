"""`paged_attention`: decoding over a key/value cache that is kept in pages."""

from typing import Annotated, Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_fattn._api import arguments, pitfalls, scales
from jax_fattn._api.attention import Prepared, run
from jax_fattn._api.canonical import canonical
from jax_fattn._api.key_lists import with_key_indices
from jax_fattn._api.keywords import Factors, Integers, MaskMod, PagedKeywords, ScoreMod, Window
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem import FAR, Operands
from jax_fattn._problem.visibility import aligned_window, clamped_lengths
from jax_fattn._transforms.meshes import spec_of
from jax_fattn._transforms.reverse_only import without_gradient


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: Integers,
    *,
    return_residual: Literal[False] = ...,
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[PagedKeywords],
) -> Array: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: Integers,
    *,
    return_residual: Literal[True],
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[PagedKeywords],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: Integers,
    *,
    return_residual: bool = ...,
    return_key_weights: bool = ...,
    **keywords: Unpack[PagedKeywords],
) -> Any: ...
def paged_attention(
    query: Annotated[ArrayLike, "B T N D"],
    key_pages: Annotated[ArrayLike, "pages page_size K D"],
    value_pages: Annotated[ArrayLike, "pages page_size K Dv"] | None,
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
    cu_seqlens_q: Annotated[Integers, "B+1"] = None,
    descale: Factors | None = None,
    value_head_size: int | None = None,
    new_token_mask: Annotated[ArrayLike, "#B T T"] | None = None,
    reproducible: bool = False,
    alibi_slopes: Annotated[ArrayLike, "#B N"] | None = None,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    key_indices: Annotated[Integers, "B T ?K count"] = None,
    key_block_size: int = 1,
    return_key_weights: bool = False,
) -> Any:
    """Attention of each sequence's newest tokens over its pages of a shared pool. Forward only.

    The other keyword arguments are those of `attention`, with bottom-right alignment.

    Args:
      query: `[B, T, N, D]`, the last `T` tokens of each sequence. A row with a shorter
        `query_seq_lengths` has its tokens first and padding after them.
      key_pages: `[pages, page_size, K, D]`, in the query's dtype or in FP8.
      value_pages: `[pages, page_size, K, Dv]`, or None with `value_head_size`.
      page_table: `[B, pages_per_sequence]` integers. Entries past a sequence's length, or wholly
        behind its window, may hold anything. A traced entry outside the pool cannot be checked,
        and is clamped into it.
      key_value_seq_lengths: `[B]` integers, which count the new tokens too. One beyond the table
        is clamped to it, with a warning unless it is traced.
      cu_seqlens_q: `[B + 1]` integers, which may be traced. The query is then `[tokens, N, D]`,
        with the sequences end to end. One may have no query, and tokens past the last give zeros.
      descale: for an FP8 pool, the factors of query, key and value. The last two may be `[K]`.
      value_head_size: the value is this many of the key's first entries, as in MLA.
      new_token_mask: boolean `[B, T, T]`, True where a new token may see another, as in a tree of
        drafts. With `cu_seqlens_q` it has any size, and leaves the tokens beyond that free.
      reproducible: make a sequence's output equal bit for bit whatever else is in the batch.
      key_indices: as for `attention`, with the query's own leading axes. Keys count within a
        sequence.

    Returns:
      The output, shaped like the query with `Dv` for `D`. Or with it the float32 residual, which
      lacks that axis, and then the key weights.
    """
    is_flat = cu_seqlens_q is not None
    query, key, value, value_size = _vectors(
        query, key_pages, value_pages, value_head_size, is_flat
    )
    table = arguments.integers("page_table", page_table)
    if table.ndim != 2 or not (is_flat or table.shape[0] == query.shape[0]):
        rows = "sequences" if is_flat else query.shape[0]
        raise ValueError(
            f"page_table has shape {table.shape}, but must be [{rows}, pages per sequence]."
        )
    if key_value_seq_lengths is None:
        raise ValueError("key_value_seq_lengths is needed: it says which pages are in use.")
    batch, starts = table.shape[:1], None
    q_lengths = arguments.lengths("query_seq_lengths", query_seq_lengths, batch)
    if is_flat:
        bounds = _query_bounds(cu_seqlens_q, q_lengths, query.shape[1], batch[0])
        starts, q_lengths = bounds[:-1], jnp.diff(bounds)

    # The problem gets a row for each sequence, of whose query only the shape is used.
    rows_shape: Any = jax.ShapeDtypeStruct((*batch, *query.shape[1:]), query.dtype)
    operands = Operands(
        rows_shape,
        key,
        value,
        q_lengths=q_lengths,
        kv_lengths=arguments.lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
        page_table=arguments.saturate_to_int32(table),
        new_token_mask=_new_token_mask(new_token_mask, batch[0], query.shape[1], is_flat),
    )
    new_tokens = cu_seqlens_q if is_flat else query_seq_lengths
    _check_table(operands, table, key_value_seq_lengths, new_tokens, is_flat, local_window_size)
    if arguments.is_window_data(local_window_size):
        window = _traced_window(operands, local_window_size, is_causal)
        operands, local_window_size, is_causal = operands._replace(window=window), None, False
    operands = operands._replace(query=query) if starts is None else _flat(operands, query, starts)
    operands, options = canonical(
        scales.with_descale(operands, descale),
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        causal_alignment="bottom_right",
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        implementation=implementation,
        reproducible=reproducible,
    )
    operands, options, lists_lack_heads = with_key_indices(
        operands, options, 4 - is_flat, key_indices, key_block_size, return_key_weights
    )
    operands, sinks = without_gradient(
        (operands, arguments.sinks(sinks, operands.q_heads)),
        "paged_attention has no gradient. To train, gather the pages and call attention.",
    )
    options = options.replace(value_head_size=value_size)
    return_residual = arguments.flag("return_residual", return_residual)
    return run(Prepared(operands, sinks, options, return_residual, int(is_flat), lists_lack_heads))


def _vectors(
    query: Any, keys: Any, values: Any, value_size: Any, is_flat: bool
) -> tuple[Array, Array, Array, int | None]:
    """Flat queries become one row."""
    names = ("query", "key_pages", "value_pages")
    query, key, value, value_size = arguments.query_key_shared_value(
        query, keys, values, value_size, names, takes_fp8_cache=True
    )
    arguments.refuse_fp8("paged_attention", query)
    if query.ndim != 4 - is_flat or key.ndim != 4:
        raise ValueError(
            f"query {query.shape} must be [batch, tokens, heads, head size], or with cu_seqlens_q "
            f"[tokens, heads, head size], and key_pages {key.shape} must be [pages, page size, "
            "heads, head size]."
        )
    return query[None] if is_flat else query, key, value, value_size


def _query_bounds(given: Any, q_lengths: Array | None, tokens: int, sequences: int) -> Array:
    if q_lengths is not None:
        raise ValueError("cu_seqlens_q gives the queries' lengths: leave query_seq_lengths out.")
    bounds = arguments.boundaries("cu_seqlens_q", given, tokens, "queries")
    if bounds.shape != (sequences + 1,):
        raise ValueError(
            f"cu_seqlens_q has shape {bounds.shape}, but must be ({sequences + 1},): one more "
            "than the rows of page_table."
        )
    return bounds


def _flat(by_sequence: Operands, query: Array, starts: Array) -> Operands:
    q_lengths, kv_lengths = (x[:, 0] for x in clamped_lengths(by_sequence))
    if any(spec_of(kv_lengths)):  # The one row of flat queries has all sequences.
        kv_lengths = jax.sharding.reshard(kv_lengths, jax.P())
    spans = jnp.stack([starts, q_lengths, jnp.zeros_like(starts), kv_lengths], -1)[None]
    return by_sequence._replace(query=query, q_lengths=None, kv_lengths=None, spans=spans)


def _new_token_mask(x: Any, sequences: int, tokens: int, is_flat: bool) -> Array | None:
    if x is None:
        return None
    x = arguments.as_array("new_token_mask", x)
    if x.dtype != bool:
        raise TypeError(
            f"new_token_mask must be boolean, with True to attend, but is {x.dtype}. For zeros and "
            "ones, pass new_token_mask != 0."
        )
    size = x.shape[-1] if is_flat and x.ndim else tokens
    shape = (sequences, size, size)
    x = arguments.fit_rank("new_token_mask", x, shape, "[batch, new tokens, new tokens]")
    return None if size == 0 else arguments.broadcast(jnp.asarray(x), shape)


def _traced_window(by_sequence: Operands, window: Any, is_causal: Any) -> Array:
    name, sides = "local_window_size", arguments.window_sides(window)
    pitfalls.check_window(*sides)

    def reach(side: Any) -> Array:
        side = arguments.integers(name, 2 * FAR if side is None else side)
        side = arguments.fit_rank(name, side, (*by_sequence.batch, 1, 1, 1), "[batch, 1, 1, 1]")
        return arguments.saturate_to_int32(side)[..., 0, 0]

    left, right = map(reach, sides)
    right = jnp.minimum(right, 0) if arguments.flag("is_causal", is_causal) else right
    return aligned_window(by_sequence, left, right, is_bottom_right=True)


def _check_table(
    by_sequence: Operands, table: Any, lengths: Any, new_tokens: Any, is_flat: bool, window: Any
) -> None:
    """Checks the table as far as it, and what is seen of it, is known while tracing."""
    if not arguments.is_readable(lengths):
        return
    pages, page_size = by_sequence.key.shape[:2]
    lengths = np.asarray(lengths).reshape(-1, 1)
    pitfalls.check_paged_lengths(lengths, table.shape[1], page_size)
    is_known = arguments.is_readable(table) and arguments.is_readable(new_tokens)
    if not is_known or arguments.is_window_data(window) or not by_sequence.is_static:
        return
    table, first_keys = np.asarray(table), np.arange(table.shape[1]) * page_size
    queries = np.asarray(by_sequence.q_len if new_tokens is None else new_tokens, np.int64)
    queries = (np.diff(queries) if is_flat else queries).clip(0, by_sequence.q_len).reshape(-1, 1)
    keys = lengths.astype(np.int64).clip(0, by_sequence.kv_len)
    is_seen = (first_keys < keys) & (queries > 0)
    if (left := arguments.window(window)[0]) is not None:
        is_seen &= first_keys + page_size > keys - queries - left
    if len(outside := np.argwhere(is_seen & ((table < 0) | (table >= pages)))):
        row, column = outside[0]
        raise ValueError(
            f"page_table[{row}, {column}] is {table[row, column]}, but the pool has {pages} pages. "
            "Only entries past a sequence's length, or behind its window, may lie outside it."
        )
