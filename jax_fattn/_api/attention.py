"""`attention`, the call that most users need."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jax_fattn._api import arguments, masking, scales
from jax_fattn._api.canonical import canonical
from jax_fattn._api.constant_masks import absorb_mask
from jax_fattn._api.key_lists import with_key_indices
from jax_fattn._api.keywords import (
    Alignment,
    AttentionKeywords,
    Factors,
    Integers,
    MaskMod,
    Quantization,
    ScoreMod,
    Window,
)
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem import FP8_DTYPES, Operands, Options
from jax_fattn._transforms.core import attend
from jax_fattn._transforms.reverse_only import without_gradient


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[AttentionKeywords],
) -> Array: ...
@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[AttentionKeywords],
) -> tuple[Array, Array]: ...
@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[True],
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[AttentionKeywords],
) -> tuple[Array, Array]: ...
@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    return_key_weights: Literal[False] = ...,
    **keywords: Unpack[AttentionKeywords],
) -> tuple[Array, Array, Array]: ...
@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    return_key_weights: bool = ...,
    **keywords: Unpack[AttentionKeywords],
) -> Any: ...
def attention(
    query: Annotated[ArrayLike, "*B T N D"],
    key: Annotated[ArrayLike, "*B S K D"],
    value: Annotated[ArrayLike, "*B S K Dv"] | None,
    bias: Annotated[ArrayLike, "*#B #N #T #S"] | None = None,
    mask: Annotated[ArrayLike, "*#B #N #T #S"] | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: Annotated[Integers, "*B"] = None,
    key_value_seq_lengths: Annotated[Integers, "*B"] = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    causal_alignment: Alignment = "top_left",
    segment_ids: Annotated[Integers, "*B T"] = None,
    max_segments: int | None = None,
    logits_soft_cap: float | None = None,
    sinks: Annotated[ArrayLike, "N"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    reproducible: bool = False,
    descale: Factors | None = None,
    return_max_logits: bool = False,
    key_ranges: Sequence[tuple[Integers, Integers]] | None = None,
    block_mask: Annotated[ArrayLike, "*#B #N #T/rows #S/columns"] | None = None,
    block_size: int | tuple[int, int] = 128,
    kv_segment_ids: Annotated[Integers, "*B S"] = None,
    alibi_slopes: Annotated[ArrayLike, "*#B N"] | None = None,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    value_head_size: int | None = None,
    key_indices: Annotated[Integers, "*B T ?K count"] = None,
    key_block_size: int = 1,
    return_key_weights: bool = False,
    quantization: Quantization = None,
) -> Any:
    """Scaled dot-product attention, fused on NVIDIA GPUs.

    The logits `scale * query @ key` are capped, biased and given to `score_mod`, and then masked by
    every masking option together. Softmax runs in float32, and dropout after it. A query that sees
    no key gives zeros and no gradient. Padding may hold anything finite.

    Args:
      query: `[*B, T, N, D]`.
      key: `[*B, S, K, D]`, where `K` divides `N`.
      value: `[*B, S, K, Dv]`, or None with `value_head_size`.
      bias: added to the logits; broadcasts to `[*B, N, T, S]`.
      mask: boolean, True to attend; broadcasts to `[*B, N, T, S]`.
      scale: a scalar, which may be traced. The default is `D ** -0.5`.
      is_causal: hide the keys after each query's position.
      query_seq_lengths: `[*B]` integers, clamped to `[0, T]`.
      key_value_seq_lengths: `[*B]` integers, clamped to `[0, S]`.
      local_window_size: `(left, right)`, or one number for both: position `i` sees keys
        `i - left` to `i + right`, ends included. `None` leaves a side open. A side may be traced,
        and may be an array that broadcasts like `mask`.
      implementation: `None` picks the fastest engine. `"hopper"` is our own kernels on a Hopper,
        and `"portable"` those of them that run on any GPU from the A100 on. These and `"cudnn"`
        raise `UnsupportedError` rather than fall back. `"xla"` is plain JAX. `"cudnn"` has
        no forward mode and no second derivatives.
      return_residual: also return the logits' log-sum-exp, float32 `[*B, T, N]`.
      causal_alignment: query `i` has position `i` (`"top_left"`), or `i` plus its row's key
        length less its query length (`"bottom_right"`).
      segment_ids: `[*B, T]` integers. Tokens attend to those with an equal id, and a negative id
        is padding. Without `kv_segment_ids` they are the keys' ids too, and `T == S`.
      max_segments: the most runs of ids in a row. A hint for speed; it never changes the result,
        and is ignored with dropout.
      logits_soft_cap: `cap`, to replace each logit `x` by `cap * tanh(x / cap)`.
      sinks: `[N]`, one more logit for each head, which takes weight but has no value.
      dropout_rate: the share of attention weights to drop.
      dropout_rng: a JAX random key, typed or raw, which is needed if `dropout_rate` is not 0.
        Engines draw different masks from one key.
      reproducible: make gradients equal bit for bit from run to run, at some cost in time.
        In our kernels, with no mask or ids, a row's output then does not depend on other rows.
      descale: for FP8 inputs, the factors by which the stored query, key and value are multiplied.
        An FP8 key and value may go with a 16-bit query, and their factors may then be `[K]`.
      return_max_logits: also return each head's greatest visible logit, float32 `[*B, N]`, as
        QK-clip needs. It is capped and biased, `-inf` if there is none, and has no gradient. It
        leaves out the sink, and may skip NaN.
      key_ranges: one to four pairs `(start, end)` of integers, each of which broadcasts to
        `[*B, T]`. A query sees the key at index `j` if `start <= j < end` for any pair, whatever
        the alignment. Pairs may overlap, be empty or leave the row.
      block_mask: boolean, True to attend to a block of `block_size`; broadcasts to
        `[*B, N, ceil(T / rows), ceil(S / columns)]`.
      block_size: `(rows, columns)`, or one number for both. Multiples of 128 are the fastest.
      kv_segment_ids: `[*B, S]` integers, the keys' own ids.
      alibi_slopes: `[N]` or `[*B, N]`. Adds `-slope * abs(position - j)` with the bias, where `j`
        is the key's index and the position follows `causal_alignment`.
      score_mod: a function `(logit, batch, head, query, key)` that gives a new logit, after the
        bias and ALiBi. It is written with `jax.numpy` on scalars, and may index arrays, which get
        their gradients. `batch` counts over all of `*B`, `query` is the position by
        `causal_alignment`, and `key` is the key's index. A result of `-inf` hides the key.
      mask_mod: a function `(batch, head, query, key)` of the same indices, which gives True to
        attend. Tiles that it hides are skipped.
      value_head_size: the value is this many of the key's first entries, as in MLA. The key's
        gradient is then the sum of both.
      key_indices: `[*B, T, count]` integers for all heads, or `[*B, T, K, count]`, which may be
        traced. A query sees only the keys that its list names, in any order. An index that is
        negative or past the keys names none, and one that stands twice counts twice. A key that
        no list names may hold NaN.
      key_block_size: index `i` names the keys from `i * key_block_size` up to the next block's.
      return_key_weights: also return the probability of each entry's keys, summed over the heads
        that share its list. It is float32, has the shape of `key_indices`, is taken before
        dropout, and has no gradient.
      quantization: lets a call of 16 bits be computed in 8, where that is faster. `"int8"` is for
        the logits' product, and costs about 1% of the output's norm. `"int8_fp8"` is for the
        values' product too, and costs about 4%. Such a call has no gradient.

    Returns:
      The output `[*B, T, N, Dv]` in the query's dtype. With the residual, the max logits or the
      key weights, a tuple in that order.
    """
    return run(prepare(**locals()))


class Prepared(NamedTuple):
    operands: Operands
    sinks: Array | None
    options: Options
    return_residual: bool
    added_dims: int  # Leading dimensions that the user's query lacks.
    lists_lack_heads: bool = False


def run(call: Prepared) -> Any:
    results = attend(call.operands, call.sinks, call.options, call.return_residual)

    def as_given(x: Array, most: int = call.added_dims) -> Array:
        return x.reshape(x.shape[min(call.added_dims, most) :])

    if not isinstance(results, tuple):
        return as_given(results)
    given = iter(results)
    found = [as_given(next(given)) for _ in range(1 + call.return_residual)]
    if call.options.return_max_logits:  # They have no axis of tokens for the query to lack.
        found.append(as_given(next(given), len(call.operands.batch)))
    return *found, *(as_given(x.squeeze(-2) if call.lists_lack_heads else x) for x in given)


def why_no_gradient(operands: Operands, options: Options) -> str | None:
    if operands.key.dtype in FP8_DTYPES:
        return "FP8 attention has no gradient. To train, cast the inputs to bfloat16."
    if name := options.quantization:
        return f'quantization="{name}" has no gradient. To train, pass quantization=None.'
    return None


def prepare(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    return_residual: Any = False,
    segment_ids: Any = None,
    max_segments: Any = None,
    sinks: Any = None,
    descale: Any = None,
    key_ranges: Any = None,
    block_mask: Any = None,
    block_size: Any = 128,
    kv_segment_ids: Any = None,
    value_head_size: Any = None,
    key_indices: Any = None,
    key_block_size: Any = 1,
    return_key_weights: Any = False,
    quantization: Any = None,
    **shared_options: Any,
) -> Prepared:
    """Checks a call of `attention` and makes one canonical problem of it."""
    *given, value_size = arguments.query_key_shared_value(
        query, key, value, value_head_size, takes_fp8_cache=True
    )
    # As in jax.nn, missing leading dimensions have size 1.
    rank = max(3, given[0].ndim, given[1].ndim)
    query, key, value = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in given)
    *leading, q_len, heads, _ = query.shape
    batch, kv_len = tuple(leading), key.shape[-3]
    if key.shape[:-3] != batch:
        raise ValueError(
            f"query {given[0].shape} and key {given[1].shape} must have the same batch dimensions, "
            "before [tokens, heads, head size]. Broadcast the one that is shared."
        )
    logits_shape = (*batch, heads, q_len, kv_len)
    operands = Operands(
        query,
        key,
        value,
        bias=None if bias is None else arguments.bias(bias, logits_shape),
        q_lengths=arguments.lengths("query_seq_lengths", query_seq_lengths, batch),
        kv_lengths=arguments.lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    operands = scales.with_descale(operands, descale)
    operands = masking.with_ids(operands, segment_ids, kv_segment_ids)
    operands = masking.with_key_ranges(operands, key_ranges)
    mask = None if mask is None else arguments.mask(mask, logits_shape)
    if arguments.is_window_data(shared_options.get("local_window_size")):
        is_bottom_right = shared_options.get("causal_alignment") == "bottom_right"
        window = shared_options.pop("local_window_size")
        operands, in_window = masking.with_traced_window(operands, window, is_bottom_right)
        if in_window is not None:
            mask = in_window if mask is None else in_window & mask
    operands, options = canonical(operands, **shared_options)
    operands, options = masking.with_block_mask(operands, options, block_mask, block_size)
    if mask is not None:
        operands, options = absorb_mask(operands, options, mask)
    operands, options, lists_lack_heads = with_key_indices(
        operands, options, given[0].ndim, key_indices, key_block_size, return_key_weights
    )
    if max_segments is not None:
        if segment_ids is None and mask is None and not operands.needs_spelling_out:
            raise ValueError("max_segments describes segment_ids or a mask, and neither was given.")
        if (most := arguments.whole_number("max_segments", max_segments)) < 1:
            raise ValueError(f"max_segments must be at least 1, but is {most}.")
        # cuDNN's dropout mask depends on the kernel and its capacity, which the hint would change.
        options = options if options.dropout_rate else options.replace(max_segments=most)

    sinks = arguments.sinks(sinks, heads)
    options = options.replace(quantization=arguments.quantization(quantization, key.dtype))
    if reason := why_no_gradient(operands, options):
        operands, sinks = without_gradient((operands, sinks), reason)
    return_residual = arguments.flag("return_residual", return_residual)
    options = options.replace(value_head_size=value_size)
    return Prepared(
        operands, sinks, options, return_residual, rank - given[0].ndim, lists_lack_heads
    )
