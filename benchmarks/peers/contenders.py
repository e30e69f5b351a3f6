"""Each JAX library's best way to compute a workload. `peers` says which workloads it can."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fattn
from benchmarks.harness.workloads import Inputs, Workload

Contender = Callable[[Workload, Inputs], Array]

_ARRAYS = ("query", "key", "value")


def _as_for_jax_nn(w: Workload, x: Inputs) -> dict[str, Any]:
    return {
        **{name: x[name] for name in (*_ARRAYS, "bias", "mask") if name in x},
        "is_causal": w.causal or w.is_bottom_right,
        "local_window_size": w.window,
        "query_seq_lengths": x.get("query_lengths"),
        "key_value_seq_lengths": x.get("lengths"),
    }


def _widened(w: Workload, x: Inputs) -> Inputs:
    """No peer has an FP8 kernel for a cache, so each widens it as part of the call."""
    return x | {name: x[name].astype(jnp.bfloat16) for name in _ARRAYS} if w.is_fp8 else x


def ours(w: Workload, x: Inputs, **options: Any) -> Array:
    options |= {"logits_soft_cap": w.soft_cap, "sinks": x.get("sinks")}
    if w.score:
        options["score_mod"] = functools.partial(w.score.rule, jnp, x["table"])
    if w.mask and w.is_mask_mod:
        options["mask_mod"] = functools.partial(w.mask.rule, x)
    if w.page_size:
        return jax_fattn.paged_attention(
            *(x.get(name) for name in (*_ARRAYS, "page_table", "lengths")),  # type: ignore[arg-type]
            query_seq_lengths=x.get("query_lengths"),
            cu_seqlens_q=x.get("bounds"),
            value_head_size=w.sizes[1] if w.shares_pool else None,
            local_window_size=w.window,
            reproducible=w.reproducible,
            **options,
        )
    if w.mask and "block_mask" in x:
        options |= {"mask": None, "block_mask": x["block_mask"], "block_size": w.mask.grain}
    if w.shares_pool:
        options |= {"value": None, "value_head_size": w.sizes[1]}
    if w.lists:
        options |= {"key_indices": x["key_indices"], "key_block_size": w.lists.size}
        options["return_key_weights"] = w.lists.weights
    return jax_fattn.attention(
        causal_alignment="bottom_right" if w.is_bottom_right else "top_left",
        segment_ids=x.get("ids"),
        dropout_rate=w.dropout,
        dropout_rng=x.get("rng"),
        reproducible=w.reproducible,
        quantization=w.quantization,
        **_as_for_jax_nn(w, x) | options,
    )


def ours_in_16_bits(w: Workload, x: Inputs) -> Array:
    """FP8 inputs come with wide copies, so that widening them is not timed."""
    wide = {name: x.get(f"wide_{name}", x[name]) for name in _ARRAYS}
    return ours(dataclasses.replace(w, quantization=None), x | wide)


def ours_from_boundaries(w: Workload, x: Inputs) -> Array:
    """Packed rows as FlashAttention is given them: by their boundaries rather than by ids."""
    query, key, value = (x[name].reshape(-1, *x[name].shape[2:]) for name in _ARRAYS)
    out = jax_fattn.ragged_attention(
        query,
        key,
        value,
        x["bounds"],
        is_causal=w.causal,
        local_window_size=w.window,
        logits_soft_cap=w.soft_cap,
    )
    return out.reshape(x["dout"].shape)


def jax_nn(w: Workload, x: Inputs) -> Array:
    x = _widened(w, x)
    arguments = _as_for_jax_nn(w, x)
    if w.layout == "packed":
        arguments["mask"] = x["ids"][:, None, :, None] == x["ids"][:, None, None, :]
    if "mask" in x:
        arguments["mask"] = jnp.broadcast_to(x["mask"], (*x["mask"].shape[:2], w.tokens, w.tokens))
    size, v_size = w.sizes
    arguments["value"] = jnp.pad(x["value"], [(0, 0)] * 3 + [(0, size - v_size)])
    has_cudnn = w.dtype != jnp.float32 and size <= 256 and jax.default_backend() == "gpu"
    out = jax.nn.dot_product_attention(**arguments, implementation="cudnn" if has_cudnn else "xla")
    return out[..., :v_size]


def flash_attention_3(w: Workload, x: Inputs, splits: int = 1) -> Array:
    import flash_attn3_jax as fa3

    x = _widened(w, x)
    if w.layout == "cache":
        return _flash_attention_3_on_cache(w, x, splits)
    options = {"is_causal": w.causal, "window_size": w.window or (-1, -1)}
    if w.layout == "packed":
        longest = int(w.lengths().max())
        return fa3.flash_mha_varlen(
            *(x[name].reshape(-1, *x[name].shape[2:]) for name in _ARRAYS),
            x["bounds"],
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            **options,
        ).reshape(x["query"].shape)
    return fa3.flash_mha(*(x[name] for name in _ARRAYS), **options)


def _flash_attention_3_on_cache(w: Workload, x: Inputs, splits: int) -> Array:
    """It takes no query lengths, so each run of rows with equally many queries is a call."""
    import flash_attn3_jax as fa3

    parts, start, bounds = [], 0, [0, *itertools.accumulate(w.query_lengths().tolist())]
    for queries, run in itertools.groupby(w.query_lengths().tolist()):
        rows = slice(start, start := start + len(list(run)))
        query = x["query"][slice(bounds[rows.start], bounds[rows.stop]) if w.is_flat else rows]
        out = fa3.flash_mha_with_kvcache(
            query.reshape(-1, queries, *query.shape[1:]) if w.is_flat else query[:, :queries],
            *(x[name] if w.page_size else x[name][rows] for name in ("key", "value")),
            cache_seqlens=x["lengths"][rows],
            page_table=x["page_table"][rows] if w.page_size else None,
            is_causal=w.is_bottom_right,
            window_size=w.window or (-1, -1),
            num_splits=splits if queries <= 64 else 1,  # Many queries fill the GPU unsplit.
        )
        padding = [(0, 0), (0, w.queries - queries), (0, 0), (0, 0)]
        parts.append(out.reshape(-1, *out.shape[2:]) if w.is_flat else jnp.pad(out, padding))
    return jnp.concatenate(parts)


def tokamax_kernels(w: Workload, x: Inputs) -> Array:
    import tokamax
    from absl import flags
    from tokamax._src.ops.attention import api, base

    flags.FLAGS.mark_as_parsed()
    x = _widened(w, x)
    kernels = _tokamax_triton() if max(w.sizes) > 256 else None
    if w.layout == "packed":
        starts = x["starts"]
        if w.window:
            starts = jnp.maximum(starts, jnp.arange(w.tokens)[None] - w.window[0])
        return (kernels or api.IMPLEMENTATIONS["mosaic_gpu"])(
            *(x[name] for name in _ARRAYS),
            mask=base.Mask(k_start=starts[:, None], is_causal=w.causal),
            logits_soft_cap=w.soft_cap,
        )
    # Its own choice is Mosaic GPU, then Triton, then XLA. Only float32 may need the last.
    order = None if w.dtype == jnp.float32 else ("mosaic", "triton")
    return tokamax.dot_product_attention(
        **_as_for_jax_nn(w, x),
        logits_soft_cap=w.soft_cap,
        implementation=(kernels,) if kernels else order,
    )


def _tokamax_triton() -> Any:
    """Above head size 256, Mosaic GPU's tiles do not fit shared memory. These do."""
    from tokamax._src.ops.attention import pallas_triton, pallas_triton_vjp

    tiles = dict.fromkeys(("block_m1", "block_n1", "block_m2", "block_n2"), 32)
    backward = pallas_triton_vjp.Config(**tiles, num_stages=1, num_warps=8)
    return pallas_triton.PallasTritonFlashAttention(
        config=pallas_triton.Config(block_q=64, block_k=32, num_stages=2, num_warps=8),
        vjp=pallas_triton_vjp.PallasTritonFlashAttentionVjp(config=backward),
    )
