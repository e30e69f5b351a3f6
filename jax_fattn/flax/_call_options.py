"""Hands the drop-in modules' own call arguments to their `attention_fn`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array


def with_call_options(
    function: Callable[..., Array], is_decoding: bool, is_causal: bool, **masking: Any
) -> Callable[..., Array]:
    options = {name: x for name, x in masking.items() if x is not None}
    if is_decoding and "segment_ids" in options and "kv_segment_ids" not in options:
        raise ValueError(
            "segment_ids cannot describe the cache while decoding. Pass a mask, or the ids of the "
            "whole cache as kv_segment_ids."
        )
    # flax's decode mask is causal already.
    if is_causal and not is_decoding:
        options["is_causal"] = is_causal
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**options)
    except TypeError:
        raise TypeError(
            f"This module's attention_fn does not take {' and '.join(options)}. Make it take them, "
            "or use jax_fattn.flax.make_attention_fn."
        ) from None
    if "_may_be_decoding" in signature.parameters:
        options["_may_be_decoding"] = is_decoding
    return functools.partial(function, **options)
