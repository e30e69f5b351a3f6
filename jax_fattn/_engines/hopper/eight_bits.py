"""What the Hopper forward takes in 8 bits: FP8 inputs, and 16-bit ones that it may quantize."""

import functools
from collections.abc import Iterator

from jax_fattn._engines.hopper import forward
from jax_fattn._engines.hopper.forward_tilings import EIGHT_BIT_KEYS
from jax_fattn._engines.native.call import rewrites
from jax_fattn._engines.native.limits import ROWS, batch_limits, mod_limits, type_limits
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._problem import FP8_DTYPES

HEAD_SIZES = (64, 128, 256)
_MOST_PADDING = 16 << 20
# More work on each logit would leave the softmax the bound, whatever the products' width.
_CHANGES_LOGITS = {"score", "slopes", "counts_from_end", "bias", "return_max_logits"}
_TAKEN = ROWS - _CHANGES_LOGITS | {"descale", "quantization"}
_PRODUCTS = {
    None: "both products are computed in FP8, and summed in float32",
    "int8": "the logits are computed in int8",
    "int8_fp8": "the logits are computed in int8, and the values' product in FP8",
}


def plan(request: NativeRequest) -> Answer:
    if findings := request.beyond(_TAKEN) or list(_limits(request)):
        return Refusal(tuple(findings))
    if (operands := request.operands).segment_ids is not None:
        # Tiles of a mask start at aligned keys, as scales and transposed values need.
        request = request.replace(operands=operands._replace(kv_segment_ids=operands.key_ids))
    texts = _PRODUCTS[request.options.quantization], *rewrites(request)
    return Plan("hopper", functools.partial(forward.run, request), texts)


def _limits(request: NativeRequest) -> Iterator[Finding]:
    operands = request.operands
    yield from type_limits(request, *(x.name for x in FP8_DTYPES))
    if not operands.is_static:
        return
    yield from batch_limits(request)
    yield from mod_limits(request)
    yield from forward.size_limits(request)
    size, value_size = operands.query.shape[-1], operands.value.shape[-1]
    if size != value_size or size not in HEAD_SIZES:
        yield Finding("head size", "it takes equal head sizes of 64, 128 or 256.")
    padding = -operands.kv_len % EIGHT_BIT_KEYS
    padding_bytes = request.rows_on_a_device * operands.kv_heads * padding * value_size
    if padding > 3 * operands.kv_len and padding_bytes > _MOST_PADDING:
        yield Finding("memory", f"so many short rows would be padded to {EIGHT_BIT_KEYS} keys.")
    if request.options.quantization == "int8" and _may_read_before_a_window(request):
        yield Finding("window", "its tiles would read values before the window, which may be NaN.")


def _may_read_before_a_window(request: NativeRequest) -> bool:
    """Beside a mask, they must be finite in any case."""
    operands, options = request.operands, request.options
    may_start_late = options.left is not None and (options.bottom_right or options.left < 0)
    return not operands.has_any_mask and (may_start_late or operands.window is not None)
