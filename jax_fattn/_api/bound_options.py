"""Options of `attention` that a user gives once for all of a model's calls."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._api import arguments
from jax_fattn._api.attention import attention

_SET_BY_THE_MODEL = {
    "query",
    "key",
    "value",
    "value_head_size",
    "dropout_rate",
    "dropout_rng",
    "return_residual",
    "return_max_logits",
    "return_key_weights",
}
_OPTIONS = sorted(set(inspect.signature(attention).parameters) - _SET_BY_THE_MODEL)


def check_bound_options(
    function: str, axis_name: Any, strategy: Any, options: dict[str, Any]
) -> None:
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(
            f"{function} does not take {', '.join(unknown)}. Dropout is set on the model's "
            f"layer, and the options are compute_dtype, axis_name, strategy, {', '.join(_OPTIONS)}."
        )
    if axis_name is None and strategy != "ring":
        raise ValueError("strategy needs axis_name: the mesh axis that splits the tokens.")


def add_call_options(options: dict[str, Any], bias: Any, mask: Any, is_causal: bool) -> None:
    if bias is not None:
        options["bias"] = bias if options.get("bias") is None else bias + options["bias"]
    masks = [x for x in (mask, options.get("mask")) if x is not None]
    if masks:
        with jax.ensure_compile_time_eval():  # A constant mask stays one.
            first, last = (jnp.asarray(x, bool) for x in (masks[0], masks[-1]))
            options["mask"] = first if len(masks) == 1 else first & last
    if arguments.flag("is_causal", is_causal):
        options["is_causal"] = True


def add_once(options: dict[str, Any], **of_the_call: Any) -> None:
    for name, x in of_the_call.items():
        if x is not None:
            if options.get(name) is not None:
                raise ValueError(f"{name} was given both for all calls and for this one.")
            options[name] = x


def place_decoded_token(options: dict[str, Any], mask: Array, may_be_decoding: bool) -> None:
    """A model decodes over the whole cache, and only the mask says where the new token is."""
    options.pop("is_causal", None)
    by_position = ["local_window_size"] + [
        "alibi_slopes",
        "score_mod",
        "mask_mod",
    ] * may_be_decoding
    if any(options.get(name) is not None for name in by_position):
        mask = jnp.asarray(mask, bool).reshape((1,) * max(0, 3 - mask.ndim) + mask.shape)
        ends = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1) + 1
        options.setdefault("key_value_seq_lengths", jnp.where(mask, ends, 0).max((-3, -2, -1)))
        options["causal_alignment"] = "bottom_right"
