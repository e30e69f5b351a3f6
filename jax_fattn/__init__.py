"""Fused attention for JAX on NVIDIA GPUs."""

import pkgutil as _pkgutil

# In a checkout this folder hides the installed package, and only that has the native module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_fattn._api.attention import attention
from jax_fattn._api.context_parallel import context_parallel_attention
from jax_fattn._api.explain import Explanation, explain, explain_calls
from jax_fattn._api.mask_tiles import MaskTiles, mask_tiles
from jax_fattn._api.merge import merge
from jax_fattn._api.paged import paged_attention
from jax_fattn._api.plan_cache import clear_plan_cache, plan_cache_info
from jax_fattn._api.ragged import ragged_attention
from jax_fattn._ffi import targets as _targets
from jax_fattn._ffi.targets import export_checks
from jax_fattn._override import override
from jax_fattn._problem.errors import FallbackWarning, UnsupportedError
from jax_fattn._transforms.derivatives import CHECKPOINT_NAME

__version__ = "0.3.0"

__all__ = [
    "CHECKPOINT_NAME",
    "Explanation",
    "FallbackWarning",
    "MaskTiles",
    "UnsupportedError",
    "__version__",
    "attention",
    "clear_plan_cache",
    "context_parallel_attention",
    "explain",
    "explain_calls",
    "export_checks",
    "mask_tiles",
    "merge",
    "override",
    "paged_attention",
    "plan_cache_info",
    "ragged_attention",
]

_targets.register_targets()
