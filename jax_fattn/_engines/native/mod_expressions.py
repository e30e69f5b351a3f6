"""Each operation of a user's function as an expression in C++.

Only our own words and numbers are written. xla_ffi/kernels/attention/mod_math.cuh has the helpers.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fattn._problem.mods.graph import Node

TYPES = {
    "bool": "bool",
    **dict.fromkeys(("float32", "bfloat16", "float16"), "float"),
    **{"int8": "signed char", "int16": "short", "int32": "int32_t"},
    **{x: f"{x}_t" for x in ("uint8", "uint16", "uint32")},
}
_ROUNDED = {"bfloat16": "Rounded<BFloat16>", "float16": "Rounded<Float16>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_ANY = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    "stop_gradient": "{0}",
    "max": "Greater({0}, {1})",
    "min": "Lesser({0}, {1})",
    "clamp": "Lesser(Greater({0}, {1}), {2})",
}
_OF_BOOLS = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "!{0}"}
# A signed integer that overflows would be undefined.
_OF_INTEGERS = _OF_BOOLS | {
    "not": "~{0}",
    "add": "uint32_t({0}) + {1}",
    "sub": "uint32_t({0}) - {1}",
    "mul": "uint32_t({0}) * {1}",
    "square": "uint32_t({0}) * {0}",
    "neg": "-uint32_t({0})",
    "abs": "{0} < 0 ? -uint32_t({0}) : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "div": "Quotient({0}, {1})",
    "rem": "Remainder({0}, {1})",
    "shift_left": "ShiftedLeft({0}, {1})",
    "shift_right_logical": "ShiftedRight({0}, {1})",
    "shift_right_arithmetic": "ShiftedRightWithSign({0}, {1})",
    "population_count": "__popc(BitsOf({0}))",
    "clz": "__clz(BitsOf({0})) - (32 - 8 * sizeof({0}))",
}
_AS_IN_C = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log
    log1p log2 sin sinh sqrt rsqrt tan tanh
""".split()  # noqa: SIM905
_OF_FLOATS = {
    **{name: f"{name}f({{0}})" for name in _AS_IN_C},
    **{name: f"{name}f({{0}}, {{1}})" for name in ("atan2", "pow", "nextafter")},
    **dict.fromkeys(("add", "add_any"), "{0} + {1}"),
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmodf({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "square": "{0} * {0}",
    "one_minus_square": "fmaf(-{0}, {0}, 1)",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "is_finite": "fabsf({0}) < Infinity()",
    "logistic": "1 / (1 + expf(-{0}))",
    "erf_inv": "erfinvf({0})",
}
_QUICK = {
    "div": "{0} * Reciprocal({1})",
    "exp": "QuickExp({0})",
    "log": "QuickLog({0})",
    "log1p": "QuickLog1p({0})",
    "tanh": "QuickTanh({0})",
    "logistic": "Reciprocal(1 + QuickExp(-{0}))",
}


def expression(node: Node, args: list[str], is_quick: bool) -> str | None:
    """Gives None for an operation that we lack. A quick one is good enough for 16 bits."""
    if node.op == "literal":
        return _number(node)
    if not (pattern := _pattern(node, is_quick)):
        return None
    text, rounded = pattern.format(*args), _ROUNDED.get(node.dtype.name)
    return f"{rounded}({text})" if rounded else text


def _number(node: Node) -> str:
    if not node.is_float:
        return f"{int(node.detail) % 2**32:#x}u"
    return f"__uint_as_float({int(node.detail.astype(np.float32).view(np.uint32)):#x}u)"


def _pattern(node: Node, is_quick: bool) -> str | None:
    if not node.args:
        return None
    given = node.args[0]
    if node.op == "select_n":
        last = len(node.args) - 2
        return "".join(f"{{0}} <= {i} ? {{{i + 1}}} : " for i in range(last)) + f"{{{last + 1}}}"
    if node.op == "convert_element_type":
        is_cut = given.is_float and jnp.issubdtype(node.dtype, jnp.integer)
        return f"Truncated<{TYPES[node.dtype.name]}>({{0}})" if is_cut else "{0}"
    if node.op == "integer_pow":
        return f"Power<{int(node.params['y'])}>({{0}})"
    if node.op == "round":
        is_to_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return "rintf({0})" if is_to_even else "roundf({0})"
    if given.is_float:
        return (is_quick and _QUICK.get(node.op)) or (_OF_ANY | _OF_FLOATS).get(node.op)
    return (_OF_ANY | (_OF_BOOLS if given.dtype == bool else _OF_INTEGERS)).get(node.op)
