"""What the Hopper backward takes, and its call."""

import functools
import math

from jax import Array

from jax_fattn._engines.hopper import stored_ds
from jax_fattn._engines.hopper.dbias import faster_kernel
from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.hopper.limits import findings_on, spans_in_a_row
from jax_fattn._engines.hopper.slices import sliced_config
from jax_fattn._engines.native.call import Call, rewrites, shape_of
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.masks import differs_within_group
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._engines.portable.passes import Passes
from jax_fattn._ffi import native
from jax_fattn._ffi.targets import HOPPER_BACKWARD
from jax_fattn._problem import Gradients, resize

# Owned rows must mostly stay in L2. They fill the GPU, or else end soon anyway.
_MOST_KEPT_BYTES, _LEAST_FILL, _FEW_STEPS = 384 << 10, 0.8, 4
_NO_ROOM = Finding(
    "size", "its queue has no room for so many sequences in one row. Split the call."
)


def plan(request: NativeRequest) -> Answer:
    if findings := findings_on(request) or [_NO_ROOM] * (workspace_bytes(request) is None):
        return Refusal(tuple(Finding(name, f"for gradients, {text}") for name, text in findings))
    texts = rewrites(request, shares_pool=sliced_config(request).shares_pool)
    if keys := stored_ds.chunk_keys(request):
        run = functools.partial(stored_ds.backward, request, keys, _run_without_dquery)
        return Plan("hopper", run, (*texts, f"dS is stored for {keys:,} keys at a time"))
    return Plan("hopper", functools.partial(_run, request), texts)


def workspace_bytes(request: NativeRequest) -> int | None:
    """Gives None if the kernel cannot take the call. If it can, it takes any shard too."""
    return native.backward_bytes(shape_of(request, _config(request), spans=spans_in_a_row(request)))


def _config(request: NativeRequest) -> Config:
    operands, bias = request.operands, request.operands.bias
    logits = (*operands.batch, operands.q_heads, operands.q_len, operands.kv_len)
    # The kernel has dS in the inputs' dtype, and past the score's derivative.
    is_ds = bias is not None and (bias.shape, bias.dtype) == (logits, operands.query.dtype)
    is_linear = request.options.score.is_linear and operands.score_mod is None
    stores_dbias = request.with_dbias and is_ds and is_linear
    has_one_step = operands.q_len <= UNIT and operands.q_heads == operands.kv_heads
    config = sliced_config(request).replace(stores_dbias=stores_dbias, has_one_step=has_one_step)
    if _can_sum_terms(request, summing := config.summing_terms(request)):
        config = summing
    if _owns_rows(request, config):
        return config.replace(owns_rows=True)
    return config.replace(is_ordered=request.options.reproducible)


def _can_sum_terms(request: NativeRequest, config: Config) -> bool:
    """Else a portable pass makes those gradients, with the weights in float32."""
    if (mod := config.score_mod) is None or _has_row_pass(request):
        return False
    # A key's addend alone may be a cumulative sum, as a bias of one line may.
    if mod.adds and {x.by for x in mod.sums} == {"Key"}:
        return False
    if mod.adds and not config.constants:
        return True
    # Beside P times the derivative, a warpgroup with both key gradients keeps one more such tile.
    has_one_tile = len(mod.sums) == 1 or not mod.weights_need_logit
    has_places = any(x.place and "logit" in x.place.needs for x in mod.sums)
    return has_one_tile and not has_places and native.backward_key_tile(shape_of(request)) > UNIT


def _has_row_pass(request: NativeRequest) -> bool:
    """Both take a sum along each row, for which the main kernel has no registers."""
    return request.with_dslopes or (request.with_dbias and request.operands.has_wide_key_bias)


def _owns_rows(request: NativeRequest, config: Config) -> bool:
    """Whether a block should take all the keys of a head, and finish its dquery."""
    operands, shape = request.operands, shape_of(request, config)
    if "owned rows" in request.tuning.without or differs_within_group(operands):
        return False
    if not native.backward_can_own_rows(shape):
        return False
    group = operands.group
    tiles = math.ceil(operands.kv_len / native.backward_key_tile(shape))
    # Each tile of keys reads the queries, dout and the float32 sum again.
    kept_bytes = operands.q_len * group * (6 * config.head_size + 2 * config.value_size)
    kept_bytes //= 1 if request.options.right is None else 2
    if tiles > 1 and kept_bytes > _MOST_KEPT_BYTES:
        return False
    waves = math.prod(operands.batch) * operands.kv_heads / request.site.devices
    waves /= request.multiprocessors
    steps = tiles * group * math.ceil(operands.q_len / UNIT)
    return waves >= _LEAST_FILL * math.ceil(waves) or steps <= _FEW_STEPS


def _run_without_dquery(request: NativeRequest) -> tuple[Gradients, Array]:
    config = _config(request).replace(stores_dbias=True, leaves_dquery=True)
    call = Call(request, key_tile=UNIT, shares_pool=config.shares_pool)
    layouts, cotangents = call.layouts, request.cotangents
    results = call.like_gradients() | {"dbias": layouts.like_all_pairs()}
    del results["dquery"]
    if cotangents is not None and cotangents.sink_weights is not None:
        results["scalars"] = layouts.like_query_scalars()
    workspace = layouts.recordable_workspace(native.backward_bytes(shape_of(request, config)))
    got = call.launch(HOPPER_BACKWARD, config, call.saved(), results, workspace)
    grads = call.gradients(got | {"dquery": request.operands.query})
    return grads, resize(got["dbias"], -1, request.operands.kv_len)


def _run(request: NativeRequest) -> Gradients:
    operands, config = request.operands, _config(request)
    assert request.cotangents is not None
    key_tile = native.backward_key_tile(shape_of(request))
    call = Call(
        request, key_tile=key_tile, is_ordered=config.is_ordered, shares_pool=config.shares_pool
    )
    layouts = call.layouts
    results = call.like_gradients()
    if config.stores_dbias:
        results["dbias"] = layouts.like_all_pairs()
    sums_dbias = request.with_dbias and not config.stores_dbias
    if sums_dbias or request.cotangents.sink_weights is not None:
        results["scalars"] = layouts.like_query_scalars()
    results |= (term_sums := call.term_sums(config))
    workspace = layouts.recordable_workspace(workspace_bytes(request))
    got = call.launch(
        HOPPER_BACKWARD, config, call.saved(), results, workspace, most_runs=spans_in_a_row(request)
    )

    grads = call.gradients(got)
    if config.stores_dbias:
        dbias = resize(got["dbias"], -1, operands.kv_len)
        grads = grads._replace(bias=dbias.reshape(*operands.batch, -1, *dbias.shape[-2:]))
    lacks_terms = bool(request.trained_terms) and not term_sums
    if not sums_dbias and not request.with_dslopes and not lacks_terms:
        return grads
    passes = Passes(request, faster_kernel)
    if _has_row_pass(request) or lacks_terms:
        got = passes.query_gradient()
        slopes = passes.slope_gradient(got["scalars"])
        grads = grads._replace(slopes=slopes, score_mod=passes.term_gradients(got))
    return grads._replace(bias=passes.bias_gradient(got["scalars"])) if sums_dbias else grads
