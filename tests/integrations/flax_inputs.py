"""What the tests of linen and of nnx share."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from tests.support.helpers import normal
from tests.support.problems import packing

(X,) = normal((2, 24, 64), dtype=np.float32)
IDS = packing([10, 14], [3, 1, 20], tokens=24)
_QUERY, _KEY = np.ogrid[:24, :24]
MASK_FORMS = [
    ({"key_ranges": [(0, np.maximum(9, _KEY + 1))]}, (_KEY <= _QUERY) | (_KEY < 9)),
    ({"block_mask": np.tri(3, dtype=bool), "block_size": 8}, _KEY // 8 <= _QUERY // 8),
    ({"segment_ids": _KEY % 2, "kv_segment_ids": _KEY // 12}, _QUERY % 2 == _KEY // 12),
    ({"mask_mod": lambda b, h, q, k: k // 5 <= q // 5}, _KEY // 5 <= _QUERY // 5),
    ({"score_mod": lambda s, b, h, q, k: jnp.where(k > q, -jnp.inf, s)}, _KEY <= _QUERY),
]


def packed_causal_mask(ids):
    return nn.combine_masks(nn.make_attention_mask(ids, ids, jnp.equal), nn.make_causal_mask(ids))
