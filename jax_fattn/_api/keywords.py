"""The types of the public functions' arguments, which their overloads share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from jax import Array
from jax.typing import ArrayLike

from jax_fattn._engines.plan import Implementation

Alignment = Literal["top_left", "bottom_right"]
Quantization = Literal["int8", "int8_fp8"] | None
Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | list[Any] | None
Integers = ArrayLike | Sequence[Any] | None
Factors = tuple[ArrayLike, ArrayLike, ArrayLike]
ScoreMod = Callable[[Array, Array, Array, Array, Array], ArrayLike] | None
MaskMod = Callable[[Array, Array, Array, Array], ArrayLike] | None


class _Common(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool
    local_window_size: Window
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    score_mod: ScoreMod
    mask_mod: MaskMod
    value_head_size: int | None
    reproducible: bool
    implementation: Implementation


class RaggedKeywords(_Common, total=False):
    """The keywords, without the flags that decide what is returned."""

    causal_alignment: Alignment
    dropout_rate: float
    dropout_rng: ArrayLike | None


class _KeyLists(TypedDict, total=False):
    key_indices: Integers
    key_block_size: int


class AttentionKeywords(RaggedKeywords, _KeyLists, total=False):
    query_seq_lengths: Integers
    key_value_seq_lengths: Integers
    segment_ids: Integers
    kv_segment_ids: Integers
    max_segments: int | None
    descale: Factors | None
    key_ranges: Sequence[tuple[Integers, Integers]] | None
    block_mask: ArrayLike | None
    block_size: int | tuple[int, int]
    quantization: Quantization


class PagedKeywords(_Common, _KeyLists, total=False):
    query_seq_lengths: Integers
    cu_seqlens_q: Integers
    descale: Factors | None
    new_token_mask: ArrayLike | None
