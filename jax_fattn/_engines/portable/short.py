"""The kernels for rows whose keys fit one tile: what they take, and their calls."""

import functools
import math

from jax_fattn._engines.native import limits as shared
from jax_fattn._engines.native.call import Call, rewrites
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.request import NativeRequest, has_wgmma, with_one_mask
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._engines.portable.engine import limits
from jax_fattn._engines.portable.passes import FasterDBias, Passes
from jax_fattn._engines.portable.shares import dbias_layout, splits_for, summed_dbias
from jax_fattn._engines.portable.tilings import CHUNK_TOKENS, resident_blocks, short_tiling
from jax_fattn._ffi import native
from jax_fattn._ffi.targets import PORTABLE
from jax_fattn._problem import Gradients, Results

_MOST_STEPS = 16  # A backward's block takes its tiles of queries one after another.
_MOST_FEATURES_OVER_STEPS = 256  # The gradients of key and value then stay in registers.
_TOO_LONG = Finding("length", "its rows are too long for one tile.")


def plan(request: NativeRequest, faster_dbias: FasterDBias) -> Answer:
    findings = request.beyond(shared.ROWS | shared.DROPOUT) or list(limits(request))
    findings = findings or list(shared.unsliced_limits(request))
    pass_ = "short_backward" if request.is_backward else "short_forward"
    if findings := findings or [_TOO_LONG] * (not _fits(request, pass_)):
        return Refusal(tuple(findings))
    run = (
        functools.partial(_backward, faster_dbias=faster_dbias) if request.is_backward else _forward
    )
    return Plan("portable", functools.partial(run, request), rewrites(request))


def has_backward(request: NativeRequest) -> bool:
    """A forward relies on this, so neither the direction nor the batch may decide it."""
    features, of_narrow_heads = request.operands.features, 96 if has_wgmma(request) else 128
    longest = of_narrow_heads if features <= 64 else 64 if features <= 256 else 32
    is_worth_it = tile_of(request) <= longest and not is_mostly_idle(request)
    return is_worth_it and not shared.is_sliced(request) and _fits(request, "short_backward")


def is_mostly_idle(request: NativeRequest) -> bool:
    """A few queries keep one warp busy, and large float32 tiles leave no room for other blocks."""
    return request.is_wide and tile_of(request) > 2 * CHUNK_TOKENS and _vectors(request) <= 16


def tile_of(request: NativeRequest) -> int:
    return CHUNK_TOKENS * math.ceil(request.operands.kv_len / CHUNK_TOKENS)


def _vectors(request: NativeRequest) -> int:
    """A key/value head has so many queries."""
    operands = request.operands
    return operands.q_len * operands.group


def _fits(request: NativeRequest, pass_: str) -> bool:
    operands = request.operands
    if max(operands.q_len, operands.kv_len) > shared.MOST_SHORT_TOKENS or operands.score_mod:
        return False
    config, steps = _config(request, pass_), math.ceil(_vectors(request) / tile_of(request))
    most_steps = _MOST_STEPS if config.features <= _MOST_FEATURES_OVER_STEPS else 1
    if pass_ == "short_backward" and (steps > most_steps or request.options.has_other_keys):
        return False
    assert request.hardware is not None
    return native.portable_shared_bytes(config.source()) <= request.hardware.shared_bytes


def _config(request: NativeRequest, pass_: str, **own: bool) -> Config:
    masks = {"has_mask": False, "has_kept_keys": False, "asks_mask": request.is_masked}
    config = Config.of(request, pass_=pass_, ptx=request.ptx, mask_mod=None, **masks, **own)
    return config.replace(tiling=request.tuning.instead_of(short_tiling(config, tile_of(request))))


def _forward(request: NativeRequest) -> Results:
    call = Call(with_one_mask(request), has_cells=False)
    sums_delta = request.with_remainders and has_backward(request)
    config = _config(request, "short_forward", backward_sums_delta=sums_delta)
    return call.forward(PORTABLE, config, row_bytes=1)


def _backward(request: NativeRequest, faster_dbias: FasterDBias) -> Gradients:
    call, operands, tile = (
        Call(with_one_mask(request), has_cells=False),
        request.operands,
        tile_of(request),
    )
    layouts, bias, has_steps = call.layouts, operands.bias, _vectors(request) > tile
    # A bias of one line would get a line for each query.
    is_cheap = bias is not None and (bias.shape[-2] > 1 or tile == CHUNK_TOKENS)
    stores_dbias = request.with_dbias and is_cheap and not has_steps
    config = _config(request, "short_backward", has_steps=has_steps, stores_dbias=stores_dbias)

    results = dict(zip(("dquery", "dkey", "dvalue"), layouts.like_gradients(), strict=True))
    splits, sums_dbias = 1, request.with_dbias and not stores_dbias
    if bias is not None and stores_dbias:
        leading = (*layouts.leading_of_gradient(bias)[:-1], layouts.group)
        splits = _splits(request, config, math.prod(leading[:-1]))
        results["dbias"] = dbias_layout(operands, leading, splits * operands.q_len)
    assert request.cotangents is not None
    if sums_dbias or request.with_dslopes or request.cotangents.sink_weights is not None:
        results["scalars"] = layouts.like_query_scalars()
    saved = {name: x for name, x in call.saved().items() if not name.startswith("out")}
    got = call.launch(PORTABLE, config, saved, results, layouts.workspace_by_row(1), splits=splits)

    grads = call.gradients(got)
    if request.with_dslopes:
        grads = grads._replace(slopes=call.slope_gradient(got["scalars"]))
    if sums_dbias:
        return grads._replace(bias=Passes(request, faster_dbias).bias_gradient(got["scalars"]))
    return grads._replace(bias=summed_dbias(operands, got["dbias"])) if stores_dbias else grads


def _splits(request: NativeRequest, config: Config, matrices: int) -> int:
    """So many blocks take turns at the key/value heads that share a matrix of dbias."""
    operands = request.operands
    assert request.hardware is not None
    seats = 1 << (max(_vectors(request), operands.kv_len) - 1).bit_length()
    blocks = matrices / request.site.devices / max(CHUNK_TOKENS // seats, 1)
    rounds = math.prod(operands.batch) * operands.kv_heads / matrices
    wave = request.multiprocessors * resident_blocks(config, request.hardware.shared_bytes)
    return splits_for(blocks, rounds, wave, overhead=1)
