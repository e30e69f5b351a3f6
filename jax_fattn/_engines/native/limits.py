"""What our own kernels take, and where."""

import math
from collections.abc import Iterator

import jax

from jax_fattn._engines.native.mod_source import mask_source, score_source
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Engine, Finding, Request
from jax_fattn._problem.precision import EXACT, TF32, precision_names

# Every family takes these operands and options.
ALWAYS = {
    *("query", "key", "value", "q_lengths", "kv_lengths", "window", "sinks", "reproducible"),
    *("scale", "scales", "score", "slopes", "counts_from_end", "precision"),
    *("left", "right", "bottom_right"),
}
# Every family takes these where there are no pages.
ROWS = ALWAYS | {
    *("segment_ids", "kv_segment_ids", "bias", "return_max_logits"),
    *("mask", "mask_bits", "key_ranges", "block_mask", "block_size", "mask_mod"),
}
DROPOUT = {"seeds", "dropout_rate", "shared_dropout"}
DENSE = ROWS | DROPOUT | {"spans", "score_mod"}
# The kernels count tokens and vectors in 32 bits.
MOST_TOKENS, MOST_VECTORS = 2**28, 2**30
MOST_MASKED_DIMS = 6
_MOST_TERM_ENTRIES = 2**27  # So their strides fit 32 bits, in an exact gradient too.
MOST_SHORT_TOKENS = 128  # The short kernels take rows of up to so many.
TOO_LARGE = Finding("size", "it takes up to 2**30 vectors, in rows of 2**28. Split the call.")
SITE_FINDINGS = ("device", "export", "architecture", "toolchain")
WIDEST_SLICE = 256  # The features of larger heads are cut into slices.
WIDEST_KEY, WIDEST_VALUE = 576, 512


def refusal_of_site(
    request: Request, engine: Engine, suggests_portable: bool = True
) -> Finding | None:
    """It holds whatever the problem's shape is."""
    if (hardware := request.hardware) is None:
        return Finding("device", "it needs a CUDA device.")
    if request.site.is_export:
        return Finding("export", "exported programs do not hold the calls of our own kernels.")
    if (hardware.arch or 0) < 80:
        return Finding("architecture", "it needs an A100 (sm80) or a later GPU.")
    if engine == "hopper" and hardware.arch != 90:
        remedy = ' On this one, pass implementation="portable".' if suggests_portable else ""
        return Finding("architecture", f"it needs a Hopper GPU (sm90), such as an H100.{remedy}")
    return Finding("toolchain", hardware.fault) if hardware.fault else None


def type_limits(request: Request, *more_dtypes: str) -> Iterator[Finding]:
    operands = request.operands
    if (dtype := operands.query.dtype).name not in ("bfloat16", "float16", *more_dtypes):
        yield Finding("dtype", f"it takes no {dtype}. Cast query, key and value to bfloat16.")
    elif (
        request.is_wide
        and not precision_names(precision := request.options.precision) <= TF32 | EXACT
    ):
        text = f"it has no products of precision {precision}"
        yield Finding("precision", f'{text}. Use "default" or "highest".')
    if not operands.is_static:
        yield Finding("symbolic", "it takes no symbolic shapes.")


def batch_limits(request: NativeRequest, uncounted_dims: int = 0) -> Iterator[Finding]:
    operands = request.operands
    has_matrices = operands.has_any_mask or operands.bias is not None
    if has_matrices and len(operands.batch) - uncounted_dims > MOST_MASKED_DIMS:
        text = f"with a mask or a bias, it takes up to {MOST_MASKED_DIMS} batch dimensions"
        yield Finding("batch", f"{text}. Merge some.")


def mod_limits(request: NativeRequest, reads_mask_mod: bool = True) -> Iterator[Finding]:
    operands, sources = request.operands, {}
    if (mod := operands.score_mod) is not None:
        # With dropout, both directions must get our kernels.
        trained = request.trained_terms if request.is_backward else None
        sources["score_mod"] = score_source(
            mod, mod.float_terms if request.options.dropout_rate else trained
        )
    if operands.mask_mod is not None and reads_mask_mod:
        sources["mask_mod"] = mask_source(operands.mask_mod)
    for name, source in sources.items():
        if source.obstacle:
            remedy = (
                "For a pair, use elementwise operations and indexing on real numbers of 32 bits"
            )
            yield Finding(name, f"it cannot compile {source.obstacle} in {name}. {remedy}.")
    terms = jax.tree.leaves((operands.score_mod, operands.mask_mod))
    if operands.is_static and any(math.prod(x.shape[-3:]) > _MOST_TERM_ENTRIES for x in terms):
        text = f"it takes a function's arrays up to {_MOST_TERM_ENTRIES:,} entries for a row"
        yield Finding("size", f"{text}. Pass a bias or a mask.")


def dense_limits(
    request: NativeRequest, *more_dtypes: str, uncounted_dims: int = 0
) -> Iterator[Finding]:
    yield from type_limits(request, *more_dtypes)
    yield from batch_limits(request, uncounted_dims)
    yield from mod_limits(request)
    if findings := list(size_limits(request, WIDEST_KEY, WIDEST_VALUE)):
        yield from findings
    elif request.is_wide:
        for name, text in unsliced_limits(request):
            yield Finding(name, f"in float32 {text} Cast query, key and value to bfloat16.")


def size_limits(request: Request, widest_key: int, widest_value: int) -> Iterator[Finding]:
    operands = request.operands
    size, value_size = operands.query.shape[-1], operands.value.shape[-1]
    if operands.is_static and (size > widest_key or value_size > widest_value):
        most = f"{widest_key}" + f" and {widest_value}" * (widest_key != widest_value)
        text = f"it takes head sizes up to {most}, and these are {size} and {value_size}."
        yield Finding("head size", text)


def unsliced_limits(request: Request) -> Iterator[Finding]:
    return size_limits(request, WIDEST_SLICE, WIDEST_SLICE)


def is_sliced(request: Request) -> bool:
    return any(unsliced_limits(request))
