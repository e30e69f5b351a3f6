"""Which calls the portable engine takes from cuDNN, on a GPU that is no Hopper.

docs/internals/cudnn.md has this table too, and a test keeps the two alike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax

from jax_fattn._engines.branches import again_after_nan
from jax_fattn._engines.native.limits import is_sliced
from jax_fattn._engines.plan import Plan, Planner, Refusal, Request
from jax_fattn._engines.speeds import FEW_QUERIES
from jax_fattn._problem.tiles import classify_tiles

_MMA_SYNC = (*range(80, 90), *range(120, 130))  # These have no faster product than ours.
_SPARSE = 0.5  # Under so great a share of the tiles, a mask is worth our slower product.
_TILE = 64
_PREFILL = 128  # From so many queries for each sequence, products take longer than the pages.
WHY_NOT_MMA_SYNC = (
    "above head size 256, XLA's products should be faster than ours on this GPU. To compare, pass "
    'implementation="portable"'
)


class Rule(NamedTuple):
    calls: str
    grounds: str
    applies: Callable[[Request, Planner], bool]  # It gets cuDNN's planner too.
    is_everywhere: bool = True  # Or else it holds only where mma.sync is the fastest product.
    is_measured: bool = True  # That was on a Hopper. Nothing was measured on another GPU.


def _is_refused(request: Request, cudnn: Planner) -> bool:
    return isinstance(cudnn(request), Refusal) or (
        request.with_remainders and isinstance(cudnn(request.as_backward()), Refusal)
    )


def _reads_a_cache(request: Request, _: Planner) -> bool:
    operands = request.operands
    if operands.page_table is None:
        return operands.cache_factors is not None or operands.q_len <= FEW_QUERIES
    queries = math.prod(operands.query.shape[:-2]) / operands.sequences[0]
    return queries < _PREFILL or request.options.reproducible


def _has_rewritten_score(request: Request, _: Planner) -> bool:
    operands = request.operands
    # A backward is not told of the greatest logits, and must draw its forward's dropout.
    finds_max = request.options.return_max_logits and operands.seeds is None
    return finds_max or operands.scales is not None or operands.slopes is not None


def _is_trained(request: Request, _: Planner) -> bool:
    """With dropout or reproducible=True, a forward must be the same whether a backward follows."""
    return request.is_trained or request.options.dropout_rate > 0 or request.options.reproducible


def _is_irregular(request: Request, _: Planner) -> bool:
    operands = request.operands
    arrays = (operands.bias, operands.segment_ids, operands.spans, operands.page_table)
    return operands.has_mask_or_window or operands.has_lengths or any(x is not None for x in arrays)


def _can_be_counted(request: Request, _: Planner) -> bool:
    """cuDNN has its own dropout and its own last bits. It needs no mask for chunks."""
    operands = request.operands
    if request.options.reproducible:
        return False
    is_masked = operands.has_mask_or_window or operands.segment_ids is not None
    return is_masked and operands.seeds is None and operands.chunk_starts is None


RULES = (
    Rule(
        "What cuDNN refuses, and the forward of a backward that it refuses",
        "XLA takes several times as long.",
        _is_refused,
    ),
    Rule(
        "FP8 caches, up to 16 queries, and pages under fewer than 128 queries for each sequence",
        "Memory bounds them. cuDNN copies an FP8 cache, and lets NaN in from unused slots.",
        _reads_a_cache,
    ),
    Rule(
        "A traced `scale`, ALiBi, and `return_max_logits`",
        "cuDNN rounds the query again, needs a bias of all pairs, or leaves a second pass to XLA.",
        _has_rewritten_score,
    ),
    Rule(
        "Training, dropout and `reproducible=True`",
        "cuDNN's gradients can be 30% off, and there it is no faster: others timed it at 0.82 to "
        "1.0 of the speed of FlashAttention-2.",
        _is_trained,
        is_everywhere=False,
        is_measured=False,
    ),
    Rule(
        "Masks, segment ids, a bias, lengths, ragged sequences and all other pages",
        "cuDNN skips no tile of a mask, takes three times as long with a bias, and needs a copy "
        "whose padding is zero.",
        _is_irregular,
        is_everywhere=False,
    ),
)
SPARSE_MASKS = Rule(
    "A mask in which cuDNN finds no structure, if it shows under half of the tiles",
    "Others timed cuDNN there at four times the speed of `mma.sync`, and a mask costs it most of "
    "that lead. The device counts the tiles.",
    _can_be_counted,
    is_measured=False,
)


def is_another_gpu(request: Request) -> bool:
    return request.hardware is not None and request.hardware.arch not in (None, 90)


def suits_mma_sync(request: Request) -> bool:
    """Above head size 256, XLA's products are so large that a faster instruction makes them win.

    So the portable engine then needs hidden tiles to skip. That was not measured on such a GPU.
    """
    operands, hardware = request.operands, request.hardware
    assert hardware is not None
    if request.options.implementation or hardware.arch in (90, *_MMA_SYNC):
        return True
    is_packed = operands.segment_ids is not None or operands.spans is not None
    return is_packed or operands.has_mask_or_window or not is_sliced(request)


def choose(request: Request, portable: Plan, cudnn: Planner) -> Plan:
    assert request.hardware is not None
    has_mma_sync_only = request.hardware.arch in _MMA_SYNC
    if any(x.applies(request, cudnn) for x in RULES if x.is_everywhere or has_mma_sync_only):
        # Elsewhere, cuDNN may still take a cheaper problem that the device finds in a mask.
        return portable.replace(wants_structure=not has_mma_sync_only)
    theirs = cudnn(request)
    assert isinstance(theirs, Plan)
    if request.operands.page_table is not None:
        return again_after_nan(theirs, portable)
    is_counted = SPARSE_MASKS.applies(request, cudnn)
    return _by_density(request, theirs, portable) if is_counted else theirs


def _by_density(request: Request, dense: Plan, sparse: Plan) -> Plan:
    """The device runs one plan or the other. The first skips only what a static band hides."""
    given, options = request.operands, request.options
    forms: dict[str, Any] = dict.fromkeys(
        ("mask", "mask_bits", "key_ranges", "block_mask", "window", "mask_mod")
    )
    unmasked = given._replace(segment_ids=None, kv_segment_ids=None, **forms)

    def run() -> object:
        own, theirs = (classify_tiles(x, options, _TILE, _TILE).some for x in (given, unmasked))
        return lax.cond(own.mean() < _SPARSE * theirs.mean(), sparse.run, dense.run)

    return dense.replace(run=run, other_engines=(*dense.other_engines, sparse.engine))
