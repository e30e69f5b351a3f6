"""What a type checker must make of the public functions. It is never run."""

from typing import Any, assert_type

from jax import Array

from jax_fattn import (
    attention,
    context_parallel_attention,
    merge,
    paged_attention,
    ragged_attention,
)

Two = tuple[Array, Array]
Three = tuple[Array, Array, Array]


def results(x: Array, flag: bool) -> None:
    assert_type(attention(x, x, x), Array)
    assert_type(attention(x, x, x, x, x, is_causal=flag, return_residual=False), Array)
    assert_type(attention(x, x, x, local_window_size=(x, None), segment_ids=[[0, 1]]), Array)
    assert_type(attention(x, x, x, return_residual=True, key_ranges=[(0, x)]), Two)
    assert_type(attention(x, x, x, return_max_logits=True), Two)
    assert_type(attention(x, x, x, return_residual=True, return_max_logits=True), Three)
    assert_type(attention(x, x, x, return_residual=flag), Any)
    assert_type(ragged_attention(x, x, x, [0, 3], dropout_rate=0.1, dropout_rng=x), Array)
    assert_type(ragged_attention(x, x, x, x, x, return_residual=True), Two)
    assert_type(ragged_attention(x, x, x, x, return_residual=True, return_max_logits=True), Three)
    assert_type(paged_attention(x, x, None, x, [5], value_head_size=512), Array)
    assert_type(paged_attention(x, x, x, x, x, return_residual=True), Two)
    assert_type(context_parallel_attention(x, x, x, axis_name="tokens"), Array)
    assert_type(merge(attention(x, x, x, return_residual=True)), Two)


def mistakes(x: Array) -> None:
    attention(x, x, x, causal=True)  # type: ignore[call-overload]
    attention(x, x, x, implementation="triton")  # type: ignore[call-overload]
    attention(x, x, x, return_residual=True).astype(float)  # type: ignore[attr-defined]
