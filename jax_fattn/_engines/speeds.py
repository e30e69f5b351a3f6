"""Where each kernel is the fastest. The limits were timed on an H100 and an H200."""

import math

from jax_fattn._engines.hopper import forward
from jax_fattn._engines.hopper.forward_tilings import (
    UNIT,
    keys_saved_by_splits,
    mean_keys_seen,
    share_filled,
)
from jax_fattn._engines.hopper.list_tilings import is_latent
from jax_fattn._engines.native.config import has_unaligned_heads
from jax_fattn._engines.native.limits import MOST_SHORT_TOKENS, is_sliced, refusal_of_site
from jax_fattn._engines.native.packed_groups import can_pack
from jax_fattn._engines.native.request import LONG_CACHE, NativeRequest, has_wgmma
from jax_fattn._engines.portable import short
from jax_fattn._problem.visibility import is_banded

FEW_QUERIES = 16
_FEW_TOKENS = 48  # So many on either side leave much of every tile empty.
_SHORT_CACHE = 256  # From here on the decoding kernel wins, if it can pack a group.
_KEYS_OF_A_MERGE = 900  # Its other kernels take as long as so many keys.
# The portable kernels are the faster for their splits, if Hopper's would fill less of the GPU.
_IDLE_FORWARD, _IDLE_BACKWARD = 0.25, 0.5
_IDLE_LATENT = 0.25  # Lists of a latent that fill less of the GPU are split.
_MANY_CACHES = 1.5  # A batch has many caches from so many for each multiprocessor.
_SMALL_CACHE = 2**17  # A small cache has up to so many elements for a key/value head.
# Hopper's forward beats the short one on rows that nearly fill its units, in so many waves.
_NEARLY_A_UNIT, _MANY_WAVES = 60, 16

# A fused call pays a fixed time for padded copies, for a mask's lists, and for tiles that a few
# tokens leave nearly empty. In each of those times, unfused attention handles so many elements.
_WORTH_PADDING, _WORTH_A_MASK, _WORTH_EMPTY_TILES = 1.5e6, 3e6, 2e6
_ELEMENTS_OF_A_PAIR = 8  # A pair of query and key takes it as long as so many.
_KEYS_READ_WHOLE = 1024  # A longer cache may be mostly unused, and unfused attention skips nothing.

# By head size, the 8-bit forward takes this share of the 16-bit one's time. To quantize a vector
# takes as long as so many pairs do in 16 bits, and the launches as so many pairs of one feature.
_TIME_IN_EIGHT_BITS = {
    "int8": {64: 1.1, 128: 0.94, 256: 0.87},
    "int8_fp8": {64: 0.89, 128: 0.75, 256: 0.66},
}
_PAIRS_OF_A_VECTOR, _PRODUCTS_OF_LAUNCHES = 250, 2e9
_SHOWN_BY_A_MASK, _SHOWN_BY_IDS = 1 / 4, 1 / 8  # Only the device knows these shares of the keys.


def unfused_wins(request: NativeRequest) -> bool:
    """It stores the pairs, so they must be few, or no more than the inputs' elements.

    The sizes are those of the whole call, since it may be replicated on every device.
    """
    operands, is_reproducible = request.operands, request.options.reproducible
    if not request.is_on_hopper or refusal_of_site(request, "hopper") or is_sliced(request):
        return False
    elements = sum(x.size for x in operands[:3])
    pairs = math.prod(operands.query.shape[:-1]) * operands.kv_len
    hides_keys = request.is_masked or operands.has_lengths or is_banded(operands, request.options)
    is_affordable = pairs <= elements and (operands.kv_len <= _KEYS_READ_WHOLE or not hides_keys)
    is_lopsided = min(operands.q_len, operands.kv_len) <= _FEW_TOKENS
    # The bits of XLA's forward may depend on the batch.
    if is_reproducible:
        return False
    has_huge_tiles = _has_huge_tiles(request)
    if has_huge_tiles and request.is_trained:
        return is_affordable and is_lopsided
    if (is_affordable or operands.kv_len == 1) and _suits_xla_at_any_batch(request):
        return True
    is_short = not has_huge_tiles and (
        short.has_backward(request) if request.is_trained else _short_forward_wins(request)
    )
    has_empty_tiles = is_lopsided and not is_short and (request.is_trained or has_huge_tiles)
    most = _WORTH_PADDING * has_unaligned_heads(operands) + _WORTH_EMPTY_TILES * has_empty_tiles
    most += _WORTH_A_MASK * (request.is_masked and not is_short)
    return elements + _ELEMENTS_OF_A_PAIR * pairs <= most * (2 if operands.q_len == 1 else 1)


def _has_huge_tiles(request: NativeRequest) -> bool:
    """They leave a multiprocessor room for only a few warps of the portable passes."""
    return request.is_wide and max(x.shape[-1] for x in request.operands[:3]) > 128


def _suits_xla_at_any_batch(request: NativeRequest) -> bool:
    """XLA transposes no keys for one key or a lone query. Padded or narrow heads cost us most."""
    operands = request.operands
    is_padded = has_unaligned_heads(operands)
    if operands.kv_len == 1:
        return operands.q_len <= MOST_SHORT_TOKENS or is_padded or operands.features < 64
    is_lone = operands.q_len == 1 and 1 in (operands.group, operands.kv_heads)
    is_narrow = operands.features <= (64 if operands.kv_len > _FEW_TOKENS else 32)
    is_worth_it = is_padded or (is_narrow and request.is_trained)
    return is_lone and is_worth_it and operands.kv_len <= _KEYS_READ_WHOLE


def short_wins(request: NativeRequest) -> bool:
    if _is_streamed_by_tma(request):
        return False
    return short.has_backward(request) or (not request.is_backward and _short_forward_wins(request))


def _short_forward_wins(request: NativeRequest) -> bool:
    """Longer rows of wide heads need the rate of wgmma. But a mask costs that forward its jobs."""
    operands, tile = request.operands, short.tile_of(request)
    if operands.q_len <= FEW_QUERIES and operands.kv_len <= MOST_SHORT_TOKENS:
        return not (short.is_mostly_idle(request) and _has_many_caches(request))
    is_lighter = operands.features <= 64 or (request.is_masked and operands.features <= 128)
    longest = MOST_SHORT_TOKENS if is_lighter else 96 if operands.features <= 128 else 32
    return (tile <= longest or short.has_backward(request)) and operands.q_len <= MOST_SHORT_TOKENS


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
    if request.is_backward or operands.cache_factors is not None or is_sliced(request):
        return False
    shares_keys = can_pack(request) or (operands.group == 1 and operands.q_len <= FEW_QUERIES)
    is_small = operands.kv_len * operands.features <= _SMALL_CACHE
    is_slowed = has_unaligned_heads(operands) or (request.is_masked and request.is_wide)
    is_plain = operands.spans is None and not (is_banded(operands, request.options) or is_slowed)
    return shares_keys and is_small and is_plain and _has_many_caches(request)


def _has_many_caches(request: NativeRequest) -> bool:
    caches = request.rows_on_a_device * request.operands.kv_heads
    return caches >= _MANY_CACHES * request.multiprocessors


def _has_pages_or_fp8(request: NativeRequest) -> bool:
    return request.operands.page_table is not None or request.operands.cache_factors is not None


def decoding_wins(request: NativeRequest) -> bool:
    """The forward gives each head a tile of its own, but reads masks and biases faster."""
    operands = request.operands
    if _has_pages_or_fp8(request):
        return True
    if operands.q_len <= FEW_QUERIES:
        if request.is_masked or _has_huge_tiles(request):
            return True
        if operands.group > 1 and share_filled(request) > 1:
            return True
        saves_reads = operands.group > 1 or request.is_wide
        return operands.kv_len >= (_SHORT_CACHE if saves_reads else LONG_CACHE)
    has_pairs = request.is_masked or operands.bias is not None
    is_plain = not request.is_wide and (request.options.reproducible or not has_pairs)
    return is_plain and keys_saved_by_splits(request) >= _KEYS_OF_A_MERGE


def eight_bits_win(request: NativeRequest) -> bool:
    """FP8 inputs would else be widened, which costs more than their values' transposition."""
    operands, name = request.operands, request.options.quantization
    if name is None:
        return True
    keys = mean_keys_seen(request)
    if operands.segment_ids is not None:
        keys *= _SHOWN_BY_IDS
    elif operands.has_mask_or_window:
        keys = min(keys, _SHOWN_BY_A_MASK * operands.kv_len)
    queries = operands.q_len * operands.q_heads
    vectors = queries + (2 if name == "int8_fp8" else 1) * operands.kv_len * operands.kv_heads
    size = operands.query.shape[-1]
    saved = queries * keys * (1 - _TIME_IN_EIGHT_BITS[name][size]) - vectors * _PAIRS_OF_A_VECTOR
    return request.rows_on_a_device * saved * size > _PRODUCTS_OF_LAUNCHES


def lists_decode_faster(request: NativeRequest) -> bool:
    """The decoding kernel reads a key for each query that names it, but can split a list."""
    operands, options = request.operands, request.options
    assert operands.key_indices is not None
    if operands.cache_factors is not None:  # It alone reads FP8 in place.
        return True
    if options.return_key_weights:  # XLA would compute the logits again.
        return False
    if is_latent(request):
        items = request.rows_on_a_device * operands.q_len * math.ceil(operands.q_heads / UNIT)
        return not options.reproducible and items <= _IDLE_LATENT * request.multiprocessors
    listed_keys = operands.q_len * operands.key_indices.shape[-1] * options.key_block_size
    return options.key_block_size <= operands.group or listed_keys <= operands.kv_len


def portable_decoding_wins(request: NativeRequest) -> bool:
    """The portable forward splits the keys of many queries itself."""
    if request.is_on_hopper and request.options.implementation != "portable":
        return False
    has_few_queries = request.operands.q_len <= FEW_QUERIES
    return (_has_pages_or_fp8(request) or has_few_queries) and decoding_wins(request)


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
