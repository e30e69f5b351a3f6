"""jax_fattn for flax: an `attention_fn`, and drop-in attention modules for linen and nnx."""

import importlib as _importlib
import typing as _typing

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("jax_fattn.flax needs flax: pip install 'jax-fattn[flax]'.") from error

from jax_fattn.flax import linen
from jax_fattn.flax._attention_fn import attention_fn, make_attention_fn

if _typing.TYPE_CHECKING:
    from jax_fattn.flax import nnx

__all__ = ["attention_fn", "linen", "make_attention_fn", "nnx"]


def __getattr__(name: str) -> object:
    # flax's nnx does not import on every JAX that linen does, so it waits until it is asked for.
    if name == "nnx":
        return _importlib.import_module(f"{__name__}.nnx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
