"""The limit on a mask that is spelled out as an array of all pairs, as cuDNN needs it."""

import math

import jax
import jax.numpy as jnp

from jax_fattn._engines import tuning
from jax_fattn._problem import Operands

TOO_MANY_PAIRS = "pairs"  # The name of the finding.
_TERMS = ("bias", "slopes", "scales", "score_mod")


def is_affordable_as_pairs(operands: Operands, mapped_dims: int, devices: int) -> bool:
    """Mapped dimensions do not count: with dropout, both directions must get one engine."""
    if not operands.has_mask_or_window or not operands.is_static:
        return True
    forms = [x for name, x in operands.shareable().items() if name not in _TERMS and x is not None]
    shapes = [(1,) * len(operands.batch) + (1,), *(x.shape[:-2] for x in jax.tree.leaves(forms))]
    shapes += [] if operands.kv_segment_ids is None else [(*operands.batch, 1)]
    matrices = math.prod(jnp.broadcast_shapes(*shapes)[mapped_dims:])
    is_key_mask = not operands.needs_spelling_out and forms[0].shape[-2] == 1
    pairs = (1 if is_key_mask else operands.q_len) * operands.kv_len
    # A bias that is as large has been paid for, on any engine.
    paid = 0 if operands.bias is None else math.prod(operands.bias.shape[mapped_dims:])
    on_a_device = -(-matrices // devices) * pairs
    return matrices * pairs <= paid or on_a_device <= tuning.current().most_pairs
