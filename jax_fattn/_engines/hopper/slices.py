"""Heads above 256 take two partner blocks, as xla_ffi/kernels/sm90/slices.h describes."""

from jax_fattn._engines.native.config import Config, aligned_sizes
from jax_fattn._engines.native.limits import WIDEST_SLICE
from jax_fattn._engines.native.request import NativeRequest

_TWO_PANELS = 128


def slice_count(*sizes: int) -> int:
    return 2 if max(sizes) > WIDEST_SLICE else 1


def workers(request: NativeRequest) -> int:
    """So many blocks, or pairs of partners, run at once."""
    return request.multiprocessors // slice_count(*aligned_sizes(request.operands))


def sliced(config: Config, value_is_in_key: bool) -> Config:
    """A slice of the key's tile serves as that of the value, if they start alike."""
    size, value_size = config.head_size, config.value_size
    if slice_count(size, value_size) == 1:
        return config
    is_aligned = size == value_size or value_size % _TWO_PANELS == 0
    return config.replace(has_partner=True, shares_pool=value_is_in_key and is_aligned)


def sliced_config(request: NativeRequest) -> Config:
    return sliced(Config.of(request), request.options.value_head_size is not None)
