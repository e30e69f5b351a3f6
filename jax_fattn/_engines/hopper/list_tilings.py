"""How Hopper's kernels for lists of keys cut their work."""

import dataclasses
import math

import jax.numpy as jnp

from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.native.call import shape_of
from jax_fattn._engines.native.config import Config, aligned_sizes
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._ffi import native

LEAST_BLOCK = 4
_LATENT_SIZES, _LATENT_VALUE_SIZE = (512, 576), 512
# A chunk of tokens has about so many bytes of shares, and never more than the second.
_CHUNK_BYTES, _MOST_CHUNK_BYTES = 256 << 20, 1 << 30
# L2 keeps a chunk's queries, dout and sums if they have so many bytes, and mostly at twice that.
_CACHED_BYTES = 16 << 20
_ENTRIES_OF_A_BLOCK = 32  # A chunk should name each block so often, to be worth loading it.
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10  # Of a multiprocessor, and for each block.


@dataclasses.dataclass(frozen=True)
class BlockTiling:
    group: int
    block_size: int
    key_tile: int
    stages: int
    blocks: int  # So many share a multiprocessor.
    adds_dquery: bool  # It is added to memory, and not merged from shares.
    has_fine_shares: bool = False


def is_latent(request: NativeRequest) -> bool:
    options = request.options
    is_shared = options.value_head_size == _LATENT_VALUE_SIZE and options.key_block_size == 1
    return is_shared and request.operands.query.shape[-1] in _LATENT_SIZES


def piece_size(request: NativeRequest) -> int:
    """That of the equal pieces of a block that fill the tiles best, or zero if none fit."""
    size = request.options.key_block_size
    most = UNIT if request.is_backward and max(aligned_sizes(request.operands)) > 128 else 2 * UNIT
    divisors = (x for x in range(most, LEAST_BLOCK - 1, -1) if size % x == 0)
    return min(divisors, key=lambda x: size // x * math.ceil(x / UNIT), default=0)


def _has_fine_shares(request: NativeRequest) -> bool:
    """An exact delta needs eight more bits than the output has."""
    return request.with_remainders and request.operands.query.dtype == jnp.float16


def chunk_tokens(request: NativeRequest) -> int:
    """So many tokens of one row and key/value head are sorted together, or zero if none fits."""
    operands, options = request.operands, request.options
    assert operands.key_indices is not None
    count, (size, value_size) = operands.key_indices.shape[-1], aligned_sizes(operands)
    if not is_latent(request):
        entries = count * options.key_block_size // piece_size(request)
        token_bytes = entries * operands.group * 2 * max(size, value_size)
        token_bytes *= 1 + _has_fine_shares(request)
        wanted = _CHUNK_BYTES // token_bytes
        if not options.reproducible:
            least = _ENTRIES_OF_A_BLOCK * operands.kv_len // (count * options.key_block_size)
            wanted = min(wanted, max(least, _cached_tokens(request)))
    elif request.is_backward and options.reproducible:
        units = math.ceil(operands.group / UNIT)
        token_bytes = (count + -count % UNIT) * units * 4 * size
        wanted = request.multiprocessors // units
        wanted *= max(_CHUNK_BYTES // (max(wanted, 1) * token_bytes), 1)
    else:
        return operands.q_len
    most = min(max(wanted, 1), _MOST_CHUNK_BYTES // token_bytes)
    return most and math.ceil(operands.q_len / math.ceil(operands.q_len / most))


def _cached_tokens(request: NativeRequest) -> int:
    size, value_size = aligned_sizes(request.operands)
    return _CACHED_BYTES // (request.operands.group * (6 * size + 2 * value_size))


def block_tiling(request: NativeRequest, config: Config) -> BlockTiling:
    """Blocks that share a multiprocessor hide each other's waits. Registers limit them."""
    size, group = piece_size(request), request.operands.group
    is_free = request.is_backward and not request.options.reproducible
    adds = is_free and chunk_tokens(request) <= 2 * _cached_tokens(request)
    tile = max(1 << (size - 1).bit_length(), UNIT if request.is_backward else 16)
    if request.is_backward:
        sums = max(config.head_size, config.value_size) * tile // UNIT
        # Where L2 takes dquery's additions, it is the bound, and a second block gains nothing.
        has_room = sums <= (64 if config.constants or adds else 128)
        choices = [(2, 2), (1, 2)] * has_room + [(2, 1), (1, 1)]
    else:
        most = 4 if config.value_size + tile <= 128 else 3 if config.value_size + tile <= 192 else 2
        choices = [(2, blocks) for blocks in range(most, 0, -1)]

    def fits(tiling: BlockTiling) -> bool:
        shared = native.list_shared_bytes(shape_of(request, config.replace(tiling=tiling)))
        return tiling.blocks * (shared + _RESERVED_BYTES) <= _SHARED_BYTES

    is_fine = _has_fine_shares(request)
    return next(filter(fits, (BlockTiling(group, size, tile, *x, adds, is_fine) for x in choices)))
