"""A paged problem for the engines that know only padded rows, and trust their table."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import index_along
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.visibility import aligned_window, clamped_lengths, search_rows, seen_keys

_MOST_CHUNK_TOKENS, _FIXED_CHUNK_TOKENS = 128, 16
_BY_ROW = (
    "query",
    "mask",
    "q_lengths",
    "kv_lengths",
    "page_table",
    "window",
    "cache_factors",
    "slopes",
    "scales",
    "position_offsets",
    "score_mod",
    "key_indices",
    "sinks",
)


class PlainPages:
    """It has no spans and no `new_token_mask`, and its table names only pages that are seen."""

    def __init__(self, operands: Operands, options: Options):
        self._chunks, self._goes_row_by_row = None, options.reproducible
        self.rewrites: tuple[str, ...] = ()
        if options.reproducible or operands.spans is not None:
            self._chunks = _Chunks(operands, options)
            operands, options = self._chunks.operands, self._chunks.options
            order = ", which are attended one at a time" * self._goes_row_by_row
            self.rewrites = (f"the queries are cut into rows of {operands.q_len}{order}",)
        elif operands.new_token_mask is not None:
            q_length, kv_length = clamped_lengths(operands)
            operands = _with_drafts_as_mask(operands, kv_length - q_length, 0)
        self.options = options.replace(reproducible=False)
        self.operands = _with_seen_pages(operands, options)

    def of_one_call(self) -> Operands:
        rows = self._rows()
        first = jax.tree.map(lambda x: x[:1], rows) if self._goes_row_by_row else rows
        return self.operands._replace(**first)

    def attend(self, forward: Callable[[Operands], Any]) -> Any:
        """`forward` gives the output, and the residual or None."""

        def of_row(row: dict[str, Any]) -> Any:
            results = forward(self.operands._replace(**jax.tree.map(lambda x: x[None], row)))
            return jax.tree.map(lambda x: x[0], tuple(results))

        # Each row then gets the same program, whatever the batch.
        results = lax.map(of_row, self._rows()) if self._goes_row_by_row else forward(self.operands)
        return results if self._chunks is None else self._chunks.joined(*results)

    def _rows(self) -> dict[str, Any]:
        rows = {name: getattr(self.operands, name) for name in _BY_ROW}
        if not self._goes_row_by_row:
            return rows
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*self.operands.batch, *x.shape[1:])), rows
        )


class _Chunks:
    """Cuts each sequence's queries into rows of one size."""

    def __init__(self, given: Operands, options: Options):
        (rows,), (sequences,), tokens = given.batch, given.sequences, given.q_len
        self._size = size = _chunk_tokens(given, options)
        if given.spans is None:
            lengths = (jnp.broadcast_to(x, (rows, 1)) for x in clamped_lengths(given))
            self._q_lengths, kv_lengths = lengths
            self._starts, most = jnp.zeros_like(kv_lengths), rows * -(-tokens // size)
        else:
            self._starts, self._q_lengths, _, kv_lengths = jnp.unstack(given.spans, axis=-1)
            most = sequences + rows * tokens // size
        self._tokens, q_lengths = tokens, self._q_lengths.reshape(-1)
        counts = -(-q_lengths // size)
        ends = jnp.cumsum(counts)
        self._first_chunks = ends - counts

        chunk = jnp.arange(most, dtype=jnp.int32)
        owner = jnp.minimum(search_rows(ends, chunk, "right"), sequences - 1)
        offset = (chunk - self._first_chunks[owner]) * size
        row, start = owner // self._starts.shape[1], self._starts.reshape(-1)[owner]
        token = (start + offset)[:, None] + index_along(-1, size, 2)
        left = q_lengths[owner] - offset
        is_live = index_along(-1, size, 2) < left[:, None]
        query, indices = jax.tree.map(
            lambda x: x[row[:, None], jnp.minimum(token, tokens - 1)],
            (given.query, given.key_indices),
        )

        by_sequence = given._replace(
            query=jax.ShapeDtypeStruct((sequences, *given.query.shape[1:]), query.dtype),  # type: ignore[arg-type]
            q_lengths=q_lengths,
            kv_lengths=kv_lengths.reshape(-1),
            spans=None,
        )
        is_causal = options.right is not None and options.right <= 0
        if options.has_band and not is_causal:
            window = aligned_window(by_sequence, options.left, options.right, is_bottom_right=True)
            by_sequence = by_sequence._replace(window=window)
            options = options.replace(left=None, right=None, bottom_right=False)
        names = ["kv_lengths", "page_table", "window", "cache_factors", "new_token_mask"]
        names += ["slopes", "scales"]
        own = jax.tree.map(lambda x: x[owner], {x: getattr(by_sequence, x) for x in names})
        own |= {"key_indices": indices, "sinks": None if given.sinks is None else given.sinks[row]}
        if given.score_mod is not None:
            own["score_mod"] = _of_chunks(given.score_mod, owner, row, token)
        first_new = own["kv_lengths"] - q_lengths[owner]
        later = jnp.maximum(left - size, 0)
        if is_causal:  # The chunk's last query becomes the newest.
            own["kv_lengths"] -= later
        elif given.slopes is not None:
            own["position_offsets"] = -later
        if own["window"] is not None:
            own["window"] += jnp.stack([-offset, offset], -1)[:, None, None]
        query = jnp.where(is_live[..., None, None], query, 0)
        operands = by_sequence._replace(query=query, q_lengths=left.clip(0, size), **own)
        self.operands = _with_drafts_as_mask(operands, first_new[:, None], offset[:, None, None])
        self.options = options

    def joined(self, out: Array, residual: Array | None) -> tuple[Array, Array | None]:
        rows, per_row = self._starts.shape
        token = jnp.broadcast_to(index_along(-1, self._tokens, 2), (rows, self._tokens))
        index = jnp.maximum(search_rows(self._starts, token, "right") - 1, 0)
        start, length, first_chunk = (
            jnp.take_along_axis(x.reshape(rows, per_row), index, -1)
            for x in (self._starts, self._q_lengths, self._first_chunks)
        )
        is_live = (token >= start) & (token - start < length)
        chunk, place = jnp.divmod(jnp.where(is_live, token - start, 0), self._size)
        chunk = jnp.where(is_live, first_chunk + chunk, 0)
        out = jnp.where(is_live[..., None, None], out[chunk, place], 0)
        if residual is not None:
            residual = jnp.where(is_live[..., None], residual[chunk, :, place], -jnp.inf).mT
        return out, residual


def _of_chunks(mod: Mod, owner: Array, row: Array, token: Array) -> Mod:
    """Beside pages, a query's position is always a term."""

    def of_owner(x: Array) -> Array:
        return x if x.shape[0] == 1 else x[owner]

    def of_queries(x: Array) -> Array:
        return x.swapaxes(1, 2).at[row[:, None], token].get(mode="clip").swapaxes(1, 2)

    return mod.by_side(query=of_queries, key=of_owner, head=of_owner)


def _chunk_tokens(operands: Operands, options: Options) -> int:
    """About a sequence's mean, so that the rows hold at most three times the tokens."""
    if options.reproducible or not operands.is_static:
        return _FIXED_CHUNK_TOKENS
    mean = math.ceil(operands.batch[0] * operands.q_len / operands.sequences[0])
    return min(1 << (mean - 1).bit_length(), _MOST_CHUNK_TOKENS)


def _with_drafts_as_mask(operands: Operands, first_new: Array, offset: Any) -> Operands:
    """`first_new` [B, 1] is the key of a sequence's first query, `offset` before a row's."""
    if (drafts := operands.new_token_mask) is None:
        return operands
    size = drafts.shape[-1]
    token = index_along(-2, operands.q_len, 3) + offset
    draft = index_along(-1, operands.kv_len, 3) - first_new[..., None]
    lines = jnp.take_along_axis(drafts, token, -2, mode="clip")
    is_allowed = jnp.take_along_axis(lines, jnp.maximum(draft, 0), -1, mode="clip")
    mask = is_allowed | (draft < 0) | (draft >= size) | (token >= size)
    return operands._replace(mask=mask[:, None], new_token_mask=None)


def _with_seen_pages(operands: Operands, options: Options) -> Operands:
    """cuDNN reads whole tiles, so the other entries must name a page that is sure to be finite."""
    assert operands.page_table is not None
    pages, page_size = operands.key.shape[:2]
    table = operands.page_table.clip(0, pages - 1)
    begin, end = seen_keys(operands, options)
    column = index_along(-1, table.shape[1], 2)
    is_seen = (column >= begin // page_size) & (column * page_size < end)
    first = jnp.where(column == begin // page_size, table, 0).max(-1, keepdims=True)
    return operands._replace(page_table=jnp.where(is_seen, table, first))
