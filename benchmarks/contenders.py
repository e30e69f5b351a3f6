"""Each library's best way to compute a workload. `NotImplementedError` says that it has none."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fattn
from benchmarks.workloads import Inputs, Workload

OURS = "jax_fattn"
Contender = Callable[[Workload, Inputs], Array]


def _as_for_jax_nn(w: Workload, x: Inputs) -> dict[str, Any]:
    return {
        **{name: x[name] for name in ("query", "key", "value", "bias", "mask") if name in x},
        "is_causal": w.causal,
        "local_window_size": w.window,
        "query_seq_lengths": x["lengths"] if w.layout == "padded" else None,
        "key_value_seq_lengths": x.get("lengths"),
    }


def ours(w: Workload, x: Inputs, **options: Any) -> Array:
    return jax_fattn.attention(
        **_as_for_jax_nn(w, x), segment_ids=x.get("ids"), logits_soft_cap=w.soft_cap, **options
    )


def ours_from_boundaries(w: Workload, x: Inputs) -> Array:
    """Packed rows as FlashAttention-3 is given them: by their boundaries rather than by ids."""
    query, key, value = (x[n].reshape(-1, *x[n].shape[2:]) for n in ("query", "key", "value"))
    out = jax_fattn.ragged_attention(query, key, value, x["bounds"], is_causal=w.causal)
    return out.reshape(x["dout"].shape)


def jax_nn(w: Workload, x: Inputs, implementation: Any = "cudnn") -> Array:
    if w.soft_cap:
        raise NotImplementedError("it has no soft cap")
    arguments = _as_for_jax_nn(w, x)
    if w.layout == "packed":
        arguments["mask"] = x["ids"][:, None, :, None] == x["ids"][:, None, None, :]
    if w.layout == "key mask":
        arguments["mask"] = jnp.broadcast_to(x["mask"], (w.batch, 1, w.tokens, w.tokens))
    size, v_size = w.sizes
    arguments["value"] = jnp.pad(x["value"], [(0, 0)] * 3 + [(0, size - v_size)])
    return jax.nn.dot_product_attention(**arguments, implementation=implementation)[..., :v_size]


def flash_attention_3(w: Workload, x: Inputs) -> Array:
    import flash_attn3_jax as fa3

    if w.sizes != (128, 128) or w.soft_cap or w.bias or "mask" in x:
        raise NotImplementedError("its wheel has head size 128 only, and no bias, mask or cap")
    arrays = x["query"], x["key"], x["value"]
    if w.layout == "decode":
        return fa3.flash_mha_with_kvcache(*arrays, cache_seqlens=x["lengths"])
    if w.layout == "packed":
        longest = int(w.lengths().max())
        return fa3.flash_mha_varlen(
            *(array.reshape(-1, *array.shape[2:]) for array in arrays),
            x["bounds"],
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            is_causal=w.causal,
        ).reshape(x["query"].shape)
    return fa3.flash_mha(*arrays, is_causal=w.causal, window_size=w.window or (-1, -1))


def tokamax_mosaic(w: Workload, x: Inputs) -> Array:
    import tokamax
    from absl import flags
    from tokamax._src.ops.attention import api, base

    flags.FLAGS.mark_as_parsed()
    if w.layout == "packed":
        mask = base.Mask(k_start=x["starts"][:, None], is_causal=w.causal)
        return api.IMPLEMENTATIONS["mosaic_gpu"](x["query"], x["key"], x["value"], mask=mask)
    return tokamax.dot_product_attention(
        **_as_for_jax_nn(w, x), logits_soft_cap=w.soft_cap, implementation="mosaic"
    )


_PACKAGES: dict[str, tuple[str, Contender]] = {
    OURS: ("jax_fattn", ours),
    "jax.nn": ("jax", jax_nn),
    "FlashAttention-3": ("flash_attn3_jax", flash_attention_3),
    "tokamax": ("tokamax", tokamax_mosaic),
}
INSTALLED = {
    name: contender
    for name, (package, contender) in _PACKAGES.items()
    if importlib.util.find_spec(package)
}
MISSING = [name for name in _PACKAGES if name not in INSTALLED]
