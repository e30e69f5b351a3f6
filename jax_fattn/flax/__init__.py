"""jax_fattn for flax: an `attention_fn`, and drop-in attention modules for linen and nnx."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("jax_fattn.flax needs flax: pip install 'jax-fattn[flax]'.") from error

from jax_fattn.flax import linen, nnx
from jax_fattn.flax._attention_fn import attention_fn, make_attention_fn

__all__ = ["attention_fn", "linen", "make_attention_fn", "nnx"]
