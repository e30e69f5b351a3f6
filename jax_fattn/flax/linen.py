"""The drop-in attention module for `flax.linen`."""

from collections.abc import Callable
from typing import Any

from flax import linen
from jax import Array

from jax_fattn._api.keywords import MaskMod, ScoreMod
from jax_fattn.flax import _attention_fn
from jax_fattn.flax._call_options import with_call_options

__all__ = ["MultiHeadDotProductAttention"]


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """flax's module, with its arguments and its parameter tree, on `jax_fattn.attention`."""

    attention_fn: Callable[..., Array] = _attention_fn.attention_fn

    @linen.compact
    def __call__(  # type: ignore[override]
        self,
        *args: Any,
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
        **kwargs: Any,
    ) -> Array:
        """This is flax's, with the named arguments as in `jax_fattn.attention`."""
        own = self.attention_fn
        is_decoding = self.decode and self.has_variable("cache", "cached_key")
        # flax's __call__ forwards no further keyword. This instance is one apply's private copy.
        vars(self)["attention_fn"] = with_call_options(
            own,
            is_decoding,
            is_causal,
            segment_ids=segment_ids,
            kv_segment_ids=kv_segment_ids,
            key_ranges=key_ranges,
            block_mask=block_mask,
            block_size=block_size,
            score_mod=score_mod,
            mask_mod=mask_mod,
            key_indices=key_indices,
            key_block_size=key_block_size,
        )
        try:
            return super().__call__(*args, **kwargs)
        finally:
            vars(self)["attention_fn"] = own
