"""What a call does to each scaled dot product, before the bias and the masks."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Score:
    """Each field is a public argument. xla_ffi/kernels/attention/score.cuh is the kernels' twin."""

    logits_soft_cap: float | None = None

    @property
    def is_linear(self) -> bool:
        return self == Score()

    def __call__(self, x: Array) -> Array:
        cap = self.logits_soft_cap
        return x if cap is None else cap * jnp.tanh(x / cap)

    def constants(self, scale: float) -> dict[str, float]:
        """The kernels read these by name. New values compile nothing."""
        if (cap := self.logits_soft_cap) is None:
            return {}
        largest = float(np.finfo(np.float32).max)
        return {"soft_cap": cap, "scale_over_soft_cap": min(scale / cap, largest)}
