"""What the decoding kernel takes, and its call."""

import functools
import math
from collections.abc import Iterator

from jax_fattn._engines.hopper.decode_tilings import tiling_for
from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.native import limits
from jax_fattn._engines.native.call import Call, shape_of
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._ffi import native
from jax_fattn._ffi.targets import HOPPER_DECODE
from jax_fattn._problem import Results

_SUPPORTED = limits.ALWAYS | {"cache_factors"}
_BESIDE_PAGES = {"page_table", "spans", "new_token_mask"}
_WORD_BYTES = 16
# A schedule seldom wants more split items than these.
_SPLIT_ITEMS_OF_A_SEQUENCE, _MOST_SPLIT_ITEMS = 400, 2048
_MOST_SLOT_BYTES = 32 << 20


def plan(request: NativeRequest) -> Answer:
    is_paged = request.operands.page_table is not None
    findings = request.beyond(_SUPPORTED | _BESIDE_PAGES if is_paged else _SUPPORTED)
    findings += [Finding("backward", "it has no backward.")] * request.is_backward
    if findings := findings or list(limits.type_limits(request)) or list(_limits(request)):
        return Refusal(tuple(findings))
    return Plan("hopper", functools.partial(_run, request))


def _limits(request: NativeRequest) -> Iterator[Finding]:
    operands = request.operands
    size, value_size = operands.key.shape[-1], operands.value.shape[-1]
    sizes, multiple = f"these are {size} and {value_size}", _WORD_BYTES // operands.key.itemsize
    if size % multiple or value_size % multiple:
        text = f"it reads a cache whose head sizes are multiples of {multiple}, and {sizes}"
        yield Finding("paged head size", f"{text}. Pad the heads of the pool when you make it.")
    elif (value_size > 256 and value_size not in (384, 512)) or size > 576:
        text = "it takes keys of up to 576 entries, and values of up to 256, or of 384 or 512"
        yield Finding("head size", f"{text}, and {sizes}.")
    vectors = max(math.prod(operands.query.shape[:-1]), math.prod(operands.key.shape[:-2]))
    if max(operands.q_len, operands.kv_len) > limits.MOST_TOKENS or vectors > limits.MOST_VECTORS:
        yield limits.TOO_LARGE


def _config(request: NativeRequest) -> Config:
    operands, options = request.operands, request.options
    vectors = operands.q_len * operands.q_heads // operands.kv_heads
    config = Config.of(
        request,
        stored=operands.key.dtype.name,
        shares_pool=options.value_head_size is not None,
        has_few_vectors=vectors <= 8,
    )
    # The tiling decides the last bits, which must then not follow the longest query.
    has_one_unit = vectors <= UNIT and not options.reproducible
    return config.replace(tiling=request.tuning.instead_of(tiling_for(config, has_one_unit)))


def _slots_of_a_row(call: Call) -> int:
    """A slot holds the results of one vector in one split."""
    operands, layouts = call.operands, call.layouts
    per_item = min(operands.q_len * layouts.group, 2 * UNIT)
    items = min(_SPLIT_ITEMS_OF_A_SEQUENCE * math.prod(operands.sequences), _MOST_SPLIT_ITEMS)
    wanted = min(items * per_item, _MOST_SLOT_BYTES // (4 * call.value_size))
    copies = layouts.copies(layouts.kv_heads)
    shards = copies if layouts.is_paged else layouts.devices
    possible = operands.q_len * operands.q_heads * (operands.kv_len // UNIT)
    return min(math.ceil(wanted * shards / (math.prod(operands.batch) * copies)), wanted, possible)


def _run(request: NativeRequest) -> Results:
    call, row, is_fixed = Call(request), shape_of(request, rows=1), request.options.reproducible
    slots = native.fixed_decode_slots(row) if is_fixed else _slots_of_a_row(call)
    row_bytes = native.decode_bytes(row, slots)
    return call.forward(HOPPER_DECODE, _config(request), row_bytes, has_fixed_split=is_fixed)
