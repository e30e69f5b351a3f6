"""A server's step as data. Whatever its sequences do not see holds NaN."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn._check.functions import on_all_pairs
from jax_fattn._check.reference import Reference


@dataclasses.dataclass(frozen=True)
class ServerStep:
    name: str
    sequences: tuple[tuple[int, int], ...]  # The queries and the keys of each.
    form: str = "flat"  # Or "padded", or "dense".
    heads: tuple[int, int] = (8, 2)
    sizes: tuple[int, int] = (64, 64)
    page_size: int = 16
    dtype: Any = jnp.bfloat16
    stored: Any = None  # An FP8 dtype.
    shares_pool: bool = False
    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    traces_window: bool = False
    cap: float | None = None
    sinks: bool = False
    alibi: bool = False
    functions: Any = None
    lists: Any = None
    drafts: int = 0  # The size of new_token_mask.
    reproducible: bool = False
    query_size: float = 1.0  # The query is so much larger, and the scale smaller.
    has_room: bool = False  # The buffers' sizes follow from the longest sequence alone.

    def __str__(self):
        return self.name

    @property
    def fits_cudnn(self):
        if self.form == "dense":
            return True
        is_cut = self.form == "flat" or self.reproducible
        has_open_window = is_cut and self.window is not None and not self.causal
        return not (
            self.alibi or self.stored or self.drafts or self.traces_window or has_open_window
        )

    def draw(self):
        """With a row for each sequence, and the cache as it is stored."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        rows, (tokens, keys) = len(self.sequences), np.max(self.sequences, 0).clip(min=1)
        keys += -keys % self.page_size
        (heads, kv_heads), (size, value_size) = self.heads, self.sizes

        def normal(*shape):
            return rng.standard_normal(shape, np.float32)

        key = normal(rows, keys, kv_heads, size).astype(self.stored or self.dtype)
        value = normal(rows, keys, kv_heads, value_size).astype(key.dtype)
        drawn = {
            "query": (self.query_size * normal(rows, tokens, heads, size)).astype(self.dtype),
            "key": key,
            "value": key[..., :value_size] if self.shares_pool else value,
            "sinks": 2 + normal(heads) if self.sinks else None,
            "descale": None,
            "drafts": rng.random((rows, self.drafts, self.drafts)) < 0.6 if self.drafts else None,
        }
        drawn["alibi_slopes"] = np.exp2(-8 * rng.random((rows, heads))) if self.alibi else None
        if self.functions:
            drawn["tables"] = self.functions.tables(
                rng, {"B": rows, "N": heads, "T": keys, "S": keys}
            )
        if self.lists:
            drawn["key_indices"] = self.lists.draw(rng, (rows, tokens), kv_heads, keys)
        if self.stored:
            signs = np.resize([1, -1], kv_heads)
            drawn["descale"] = (0.5, *np.float32(signs * rng.uniform(1, 3, (2, kv_heads))))
        return drawn

    def _places(self, drawn):
        queries, keys = np.array(self.sequences).T[..., None, None]
        return queries, keys, *np.ogrid[: drawn["query"].shape[1], : drawn["key"].shape[1]]

    def in_band(self, drawn):
        queries, keys, token, key = self._places(drawn)
        ahead = key - (token + keys - queries)
        left, right = (np.inf if x is None else x for x in self.window or (None, None))
        right = min(right, 0) if self.causal else right
        return (token < queries) & (key < keys) & (ahead >= -left) & (ahead <= right)

    def reference(self, drawn):
        visible = self.in_band(drawn)
        for row, (queries, keys) in enumerate(self.sequences if self.drafts else ()):
            size = min(queries, self.drafts)
            visible[row, :size, keys - queries :][:, :size] &= drawn["drafts"][row, :size, :size]
        of_query, *factors = drawn["descale"] or (1, np.ones(1), np.ones(1))
        key, value = (
            np.float64(drawn[name]) * factor[None, None, :, None]
            for name, factor in zip(("key", "value"), factors, strict=True)
        )
        query = np.float64(drawn["query"]) * of_query
        dout = np.zeros((*query.shape[:-1], self.sizes[1]))
        options = {"scale": self._scale, "soft_cap": self.cap, "sinks": drawn["sinks"]}
        if self.alibi:
            queries, keys, token, index = self._places(drawn)
            distance = abs(token + keys - queries - index)[:, None]
            options["alibi"] = -drawn["alibi_slopes"][..., None, None] * distance
        visible = visible[:, None]
        if self.functions:
            queries, keys, token, index = (
                np.int32(x)[..., None, :, :] for x in self._places(drawn)
            )
            row, head = (np.int32(x) for x in np.ogrid[: len(queries), : self.heads[0], :1, :1][:2])
            indices, (score, mask, _) = (
                (row, head, token + keys - queries, index),
                vars(self.functions).values(),
            )
            if mask:
                visible = visible & np.asarray(on_all_pairs(mask, drawn["tables"], *indices))
            options |= {
                "tables": drawn["tables"],
                "score_mod": lambda t, x: on_all_pairs(score, t, x, *indices),
            }
        if self.lists:
            listed = drawn["key_indices"]
            options["counts"] = self.lists.counts(listed, self.heads[0], key.shape[1])
            options["key_weights"] = functools.partial(self.lists.weights_of, listed)
            visible = visible & (options["counts"] > 0)
        return Reference(query, key, value, dout, visible, **options)

    def arguments(self, drawn, unseen=np.nan):
        """Those that are traced."""
        queries, keys = np.int32(self.sequences).T
        is_seen = self.in_band(drawn).any(1)
        key, value = (drawn[name].copy() for name in ("key", "value"))
        key[~is_seen] = value[~is_seen] = unseen
        query = drawn["query"].copy()
        is_live = np.arange(query.shape[1]) < queries[:, None]
        query[~is_live] = unseen
        traced = {"query": query, "key_value_seq_lengths": keys, "query_seq_lengths": queries}
        traced |= {name: drawn[name] for name in ("sinks", "descale", "alibi_slopes")}
        traced |= {"tables": drawn["tables"]} if self.functions else {}
        traced |= {"key_indices": drawn["key_indices"]} if self.lists else {}
        if self.traces_window:
            traced["local_window_size"] = self.window
        if self.form == "dense":
            return traced | {"key": key, "value": value}
        if self.form == "flat":
            spare = np.full_like(query[0, :1], unseen).repeat(
                3 + self.has_room * (~is_live).sum(), 0
            )
            traced |= {"query": np.concatenate([query[is_live], spare]), "query_seq_lengths": None}
            traced["cu_seqlens_q"] = np.cumsum([0, *queries])
            if self.lists:
                indices = drawn["key_indices"]
                unread = indices[0, :1].repeat(len(spare), 0)
                traced["key_indices"] = np.concatenate([indices[is_live], unread])
        is_kept = is_seen.reshape(len(keys), -1, self.page_size).any(-1)
        pages = np.random.default_rng(0).permutation((is_kept | self.has_room).sum() + 2)
        used = pages[: is_kept.sum()]
        table = np.resize([-1, 2**31 - 1, pages[-1]], is_kept.shape)
        table[is_kept] = used
        for name, x in (("key_pages", key), ("value_pages", value)):
            traced[name] = np.full((len(pages), self.page_size, *x.shape[2:]), np.nan, x.dtype)
            traced[name][used] = x.reshape(*table.shape, -1, *x.shape[2:])[is_kept]
        traced |= {"value_pages": None} if self.shares_pool else {}
        return traced | {"page_table": table, "new_token_mask": drawn["drafts"]}

    def attend(self, traced, implementation):
        options = {
            "is_causal": self.causal,
            "local_window_size": self.window,
            "scale": self._scale,
            "logits_soft_cap": self.cap,
            "reproducible": self.reproducible,
            "implementation": implementation,
            "return_residual": True,
        }
        options |= self.lists.arguments() if self.lists else {}
        if self.functions:
            traced = dict(traced)
            options |= self.functions.arguments(traced.pop("tables"))
        if self.form == "dense":
            return jax_fattn.attention(**options | traced, causal_alignment="bottom_right")
        value_size = self.sizes[1] if self.shares_pool else None
        return jax_fattn.paged_attention(**options | traced, value_head_size=value_size)

    def results(self, drawn, implementation, unseen=np.nan):
        attend = jax.jit(self.attend, static_argnums=1)
        return self.in_rows(drawn, *attend(self.arguments(drawn, unseen), implementation))

    def in_rows(self, drawn, *results):
        """With a row for each sequence, whatever the form."""
        names = ("out", "residual", "key_weights")
        named = dict(zip(names, map(np.asarray, results), strict=False))
        if self.form != "flat":
            return named
        out, residual = named["out"], named["residual"]
        is_live = np.arange(drawn["query"].shape[1]) < np.array(self.sequences)[:, :1]
        live = is_live.sum()
        assert not out[live:].any() and np.all(residual[live:] == residual[-1])
        rows = {}
        for name, x in named.items():
            rows[name] = np.broadcast_to(x[-1], (*is_live.shape, *x.shape[1:])).copy()
            rows[name][is_live] = x[:live]
        return rows

    def mismatches(self, implementation, unseen=np.nan):
        drawn = self.draw()
        results = self.results(drawn, implementation, unseen)
        return self.reference(drawn).mismatches(results, self.dtype)

    @property
    def _scale(self):
        return self.sizes[0] ** -0.5 / self.query_size
