"""Where each kernel is the fastest. The limits were timed on an H100 and an H200."""

import math

from jax_fattn._engines.hopper import forward
from jax_fattn._engines.hopper.forward_tilings import UNIT, keys_saved_by_splits, share_filled
from jax_fattn._engines.native.config import aligned_sizes
from jax_fattn._engines.native.limits import WIDEST_FLOAT32, refusal_of_site
from jax_fattn._engines.native.packed_groups import can_pack
from jax_fattn._engines.native.request import LONG_CACHE, NativeRequest, has_wgmma
from jax_fattn._engines.portable import short

_FEW_QUERIES = 16
_SHORT_CACHE = 256  # From here on the decoding kernel wins, if it can pack a group.
_KEYS_OF_A_MERGE = 900  # Its other kernels take as long as so many keys.
# The portable kernels are the faster for their splits, if Hopper's would fill less of the GPU.
_IDLE_FORWARD, _IDLE_BACKWARD = 0.25, 0.5
# So many caches for each multiprocessor are many, and one of so many elements is small.
_MANY_CACHES, _SMALL_CACHE = 1.5, 2**17
_NEARLY_A_UNIT, _MANY_WAVES = 60, 16

# Unfused attention gets through so many elements while a fused call pays for its padded copies, for
# the lists of a mask, and for tiles that a few tokens leave nearly empty. A pair counts as several.
_OF_PADDING, _OF_A_MASK, _OF_EMPTY_TILES, _OF_A_PAIR = 1.5e6, 3e6, 2e6, 8
_KEYS_READ_WHOLE = 1024  # A longer cache may be mostly unused, and only a fused kernel skips that.


def unfused_wins(request: NativeRequest) -> bool:
    """It saves the pairs for its backward, so they must be few, or no more than the inputs."""
    operands = request.operands
    if not request.is_on_hopper or refusal_of_site(request, "hopper"):
        return False
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    elements = sum(x.size for x in operands[:3]) / request.site.devices
    pairs = math.prod(operands.query.shape[:-1]) * operands.kv_len / request.site.devices
    is_too_wide = request.is_wide and max(sizes) > WIDEST_FLOAT32
    # The bits of XLA's forward may depend on the batch.
    is_repeated = request.options.reproducible
    if is_too_wide and (request.is_backward if is_repeated else request.is_trained):
        return operands.q_len <= _FEW_QUERIES and pairs <= elements
    if is_repeated:
        return False
    is_padded = sizes != aligned_sizes(operands)
    if operands.kv_len == 1 or _is_read_in_place_by_xla(request, is_padded):
        return True
    is_short = not is_too_wide and (
        short.has_backward(request) if request.is_trained else _short_forward_wins(request)
    )
    is_lopsided = min(operands.q_len, operands.kv_len) <= 2 * _FEW_QUERIES
    most = _OF_PADDING * is_padded + _OF_A_MASK * (request.is_masked and not is_short)
    most += _OF_EMPTY_TILES * (is_lopsided and not is_short and (request.is_trained or is_too_wide))
    return elements + _OF_A_PAIR * pairs <= most * (2 if operands.q_len == 1 else 1)


def _is_read_in_place_by_xla(request: NativeRequest, is_padded: bool) -> bool:
    """Such a query needs no transposed keys. Padded or narrow heads then suit XLA at any batch."""
    operands = request.operands
    is_lone = operands.q_len == 1 and 1 in (operands.group, operands.kv_heads)
    is_narrow = operands.features <= 64 and operands.kv_len > 2 * _FEW_QUERIES
    is_worth_it = is_padded or (is_narrow and request.is_trained)
    return is_lone and is_worth_it and operands.kv_len <= _KEYS_READ_WHOLE


def short_wins(request: NativeRequest) -> bool:
    if not portable_beats_cudnn(request) or _is_streamed_by_tma(request):
        return False
    return short.has_backward(request) or (not request.is_backward and _short_forward_wins(request))


def _short_forward_wins(request: NativeRequest) -> bool:
    """Longer rows of wide heads need the rate of wgmma. But a mask costs that forward its jobs."""
    operands, tile = request.operands, short.tile_of(request)
    if operands.q_len <= _FEW_QUERIES and operands.kv_len <= short.MOST_TOKENS:
        return not (short.is_mostly_idle(request) and _has_many_caches(request))
    is_lighter = operands.features <= 64 or (request.is_masked and operands.features <= 128)
    longest = short.MOST_TOKENS if is_lighter else 96 if operands.features <= 128 else 32
    return (tile <= longest or short.has_backward(request)) and operands.q_len <= short.MOST_TOKENS


def _is_streamed_by_tma(request: NativeRequest) -> bool:
    """Hopper's forward keeps the memory busier, if plain rows fill its units."""
    operands = request.operands
    is_plain = not (request.is_masked or operands.changes_weights or operands.has_lengths)
    is_full = all(_NEARLY_A_UNIT <= x <= UNIT for x in (operands.q_len, operands.kv_len))
    is_large = operands.features >= 128 and share_filled(request) >= _MANY_WAVES
    # With reproducible=True, a forward has the same bits whether or not a backward follows.
    is_free = not (request.is_trained or request.options.reproducible)
    return is_plain and is_full and is_large and is_free and has_wgmma(request)


def portable_decodes_faster(request: NativeRequest) -> bool:
    """An item of the decoding kernel takes some microseconds to start. Small blocks hide that."""
    operands = request.operands
    if request.is_backward or not request.is_on_hopper or operands.cache_factors is not None:
        return False
    shares_keys = can_pack(request) or (operands.group == 1 and operands.q_len <= _FEW_QUERIES)
    is_small = operands.kv_len * operands.features <= _SMALL_CACHE
    is_plain = not (request.is_masked and request.is_wide) and not request.options.has_band
    is_aligned = (operands.query.shape[-1], operands.value.shape[-1]) == aligned_sizes(operands)
    is_dense = operands.spans is None and operands.window is None
    return (
        shares_keys
        and is_small
        and is_plain
        and is_aligned
        and is_dense
        and _has_many_caches(request)
    )


def _has_many_caches(request: NativeRequest) -> bool:
    caches = request.rows_on_a_device * request.operands.kv_heads
    return caches >= _MANY_CACHES * request.multiprocessors


def decoding_wins(request: NativeRequest) -> bool:
    """The forward gives each head a tile of its own, but reads masks and biases faster."""
    operands = request.operands
    if operands.page_table is not None or operands.cache_factors is not None:
        return True
    if operands.q_len <= _FEW_QUERIES:
        if request.is_masked or (operands.group > 1 and share_filled(request) > 1):
            return True
        saves_reads = operands.group > 1 or request.is_wide
        return operands.kv_len >= (_SHORT_CACHE if saves_reads else LONG_CACHE)
    has_pairs = request.is_masked or operands.bias is not None
    is_plain = not request.is_wide and (request.options.reproducible or not has_pairs)
    return is_plain and keys_saved_by_splits(request) >= _KEYS_OF_A_MERGE


def needs_splits(request: NativeRequest) -> bool:
    """An ordered backward adds its tiles of keys to a query one after another."""
    operands, is_ordered = request.operands, request.options.reproducible
    sequences = 1 if operands.spans is None else operands.spans.shape[-2]
    if not request.is_on_hopper or operands.kv_len < LONG_CACHE * sequences:
        return False
    if request.is_backward:
        units = math.prod(operands.batch) * math.ceil(operands.q_heads * operands.q_len / UNIT)
        return (
            is_ordered and units <= _IDLE_BACKWARD * request.multiprocessors * request.site.devices
        )
    has_long_walks = keys_saved_by_splits(request) >= _KEYS_OF_A_MERGE
    return (
        has_long_walks and not forward.can_split(request) and share_filled(request) <= _IDLE_FORWARD
    )


def portable_beats_cudnn(request: NativeRequest) -> bool:
    """Its tiles for 16 bits have been tuned on no other GPU."""
    return request.is_wide or request.is_on_hopper or request.options.implementation == "portable"
