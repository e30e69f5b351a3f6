"""Translates flax's `attention_fn` calls into `attention`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen.dtypes import canonicalize_dtype
from jax import Array
from jax.typing import DTypeLike

from jax_fattn._api import arguments
from jax_fattn._api.attention import prepare, run
from jax_fattn._api.bound_options import (
    add_call_options,
    add_once,
    check_bound_options,
    place_decoded_token,
)
from jax_fattn._api.context_parallel import Strategy
from jax_fattn._api.keywords import MaskMod, ScoreMod
from jax_fattn._api.over_mesh import attend_in_parallel


def make_attention_fn(
    *,
    compute_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    strategy: Strategy = "ring",
    **attention_options: Any,
) -> Callable[..., Array]:
    """An `attention_fn` for linen's and nnx's attention modules.

    Args:
      compute_dtype: casts query, key and value to this, and the output back. `jnp.bfloat16` makes a
        float32 model's attention several times as fast.
      axis_name: a mesh axis that splits the tokens, for `context_parallel_attention`, whose options
        are then the only ones. The module may run inside a `jax.shard_map` over that axis, or
        outside with the mesh set.
      strategy: that of `context_parallel_attention`.
      **attention_options: keywords of `jax_fattn.attention`, used in every call.
    """
    check_bound_options("make_attention_fn", axis_name, strategy, attention_options)

    # linen passes only the keywords that are named here.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: Any = None,
        force_fp32_for_softmax: bool = False,  # It always is. This is for the sown weights.
        einsum_dot_general: Callable[..., Array] | None = None,
        *,
        promote_dtype: Callable[..., Any] | None = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        is_causal: bool = False,
        segment_ids: Array | None = None,
        kv_segment_ids: Array | None = None,
        key_ranges: Any = None,
        block_mask: Array | None = None,
        block_size: int | tuple[int, int] | None = None,
        score_mod: ScoreMod = None,
        mask_mod: MaskMod = None,
        key_indices: Array | None = None,
        key_block_size: int | None = None,
        _may_be_decoding: bool = True,  # Our own modules know when they are not.
    ) -> Array:
        """`jax_fattn.attention`, with the arguments of flax's `dot_product_attention`."""
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError(
                "A fused kernel cannot call qk_attn_weights_einsum or attn_weights_value_einsum. "
                "Leave them out of the module, or give it flax's own attention_fn."
            )
        if einsum_dot_general not in (None, jax.lax.dot_general):
            raise ValueError(
                "A fused kernel cannot call einsum_dot_general. Leave it out, or use flax's own "
                "dot_product_attention."
            )
        if promote_dtype is not None:
            query, key, value = promote_dtype((query, key, value), dtype=dtype)
            dtype = query.dtype
        dtype = canonicalize_dtype(query, key, value) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, compute_dtype or dtype) for x in (query, key, value))
        options = dict(attention_options)
        add_once(options, score_mod=score_mod, mask_mod=mask_mod)
        if mask is not None and query.shape[-3] == 1 < key.shape[-3]:
            place_decoded_token(options, mask, _may_be_decoding)
            # Before flax 0.12.11, nnx passes it on while decoding. It would leave key 0 alone.
            is_causal = arguments.flag("is_causal", is_causal) and not _may_be_decoding
        add_call_options(options, bias, mask, is_causal)
        add_once(
            options,
            segment_ids=segment_ids,
            kv_segment_ids=kv_segment_ids,
            key_ranges=key_ranges,
            block_mask=block_mask,
            block_size=block_size,
            key_indices=key_indices,
            key_block_size=key_block_size,
        )

        if module is not None and axis_name is not None:
            raise ValueError("sow_weights needs all the tokens on one device. Leave axis_name out.")
        if module is not None:
            sown_dtype = jnp.float32 if force_fp32_for_softmax else dtype
            _sow(module, _weights(query, key, options, precision, sown_dtype))
        if not arguments.flag("deterministic", deterministic):
            options.update(
                dropout_rate=dropout_rate, dropout_rng=dropout_rng, shared_dropout=broadcast_dropout
            )
        if axis_name is None:
            return _attend(query, key, value, options, precision).astype(dtype)
        options |= {"strategy": strategy, "precision": precision}
        return attend_in_parallel(query, key, value, axis_name, options).astype(dtype)

    return attention_fn


def _attend(
    query: Array, key: Array, value: Array, options: dict[str, Any], precision: Any
) -> Array:
    call = prepare(query, key, value, **options)
    if precision is not None:
        call = call._replace(options=call.options.replace(precision=precision))
    return run(call)


def _weights(
    query: Array, key: Array, options: dict[str, Any], precision: Any, dtype: DTypeLike
) -> Array:
    """With one-hot values, the output is the weights."""
    if query.dtype.itemsize == 2 < jnp.dtype(dtype).itemsize:
        # Else they would be rounded to 16 bits on the way.
        query, key, precision = query.astype(jnp.float32), key.astype(jnp.float32), "highest"
    kv_len = key.shape[-3]
    one_hot = jnp.broadcast_to(jnp.eye(kv_len, dtype=key.dtype)[:, None], (*key.shape[:-1], kv_len))
    out = _attend(query, key, one_hot, options | {"implementation": "xla"}, precision)
    return out.swapaxes(-3, -2).astype(dtype)


def _sow(module: Any, weights: Array) -> None:
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)


attention_fn = make_attention_fn()
"""What `make_attention_fn` gives with no options."""
