"""The drop-in attention module for `flax.nnx`."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from jax_fattn._api.keywords import MaskMod, ScoreMod
from jax_fattn.flax import _attention_fn
from jax_fattn.flax._call_options import with_call_options

__all__ = ["MultiHeadAttention"]

# Looked up once: a user may assign our class to flax's name.
_flax_call = nnx.MultiHeadAttention.__call__


class MultiHeadAttention(nnx.MultiHeadAttention):
    """flax's module, with its arguments and its state, on `jax_fattn.attention`."""

    def __init__(
        self,
        *args: Any,
        attention_fn: Callable[..., Array] = _attention_fn.attention_fn,
        **kwargs: Any,
    ):
        super().__init__(*args, attention_fn=attention_fn, **kwargs)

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
        is_decoding = bool(self.decode if kwargs.get("decode") is None else kwargs["decode"])
        function = with_call_options(
            self.attention_fn,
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
        view: Any = _WithAttentionFn(self, function)
        return _flax_call(view, *args, **kwargs)


class _WithAttentionFn:
    """The module with another `attention_fn`. flax forwards no keyword, and threads share it."""

    def __init__(self, module: nnx.Module, function: Callable[..., Array]):
        vars(self).update(_module=module, _function=function)

    def attention_fn(self, *args: Any, is_causal: bool = False, **kwargs: Any) -> Array:
        return self._function(*args, **kwargs)  # It has the caller's is_causal already.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)
