"""Fused attention for JAX on NVIDIA GPUs."""

import pkgutil as _pkgutil

# In a checkout this folder hides the installed package, and only that has the native module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_fattn import _custom_call
from jax_fattn._attention import attention
from jax_fattn._context_parallel import context_parallel_attention
from jax_fattn._custom_call import export_checks
from jax_fattn._errors import FallbackWarning, UnsupportedError
from jax_fattn._explain import explain
from jax_fattn._gradients import CHECKPOINT_NAME
from jax_fattn._merge import merge
from jax_fattn._paged import paged_attention
from jax_fattn._plan_cache import clear_plan_cache, plan_cache_info
from jax_fattn._ragged import ragged_attention

__version__ = "0.1.0"

__all__ = [
    "CHECKPOINT_NAME",
    "FallbackWarning",
    "UnsupportedError",
    "__version__",
    "attention",
    "clear_plan_cache",
    "context_parallel_attention",
    "explain",
    "export_checks",
    "merge",
    "paged_attention",
    "plan_cache_info",
    "ragged_attention",
]

_custom_call.register_targets()
