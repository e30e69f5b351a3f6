"""The static options of a problem."""

import dataclasses
from typing import Any

import jax

from jax_fattn._problem.origin import Origin, caller
from jax_fattn._problem.score import Score


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for. Query `i` sees keys `i - left` to `i + right`."""

    scale: float
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    counts_from_end: bool = False  # ALiBi's alignment is bottom right, whatever the band's is.
    block_size: tuple[int, int] | None = None  # It is no larger than the lengths.
    # The value is this much of the key's start, so an engine may leave it unread.
    value_head_size: int | None = None
    score: Score = dataclasses.field(default_factory=Score)
    dropout_rate: float = 0.0
    shared_dropout: bool = False  # One mask for all rows and heads.
    reproducible: bool = False
    key_block_size: int = 1  # It is at most 64 more than a row's keys.
    # Only a forward has these three.
    quantization: str | None = None  # An engine may compute in 16 bits all the same.
    return_max_logits: bool = False
    return_key_weights: bool = False
    # These keys are a block of a ring. The backward's output and residual count the others too.
    has_other_keys: bool = False
    implementation: str | None = None
    chunk_left: int | None = None  # How far back the chunks of `chunk_starts` see.
    max_segments: int | None = None
    # JAX's setting when the call was traced; the XLA engine is itself traced later, while lowering.
    precision: Any = dataclasses.field(
        default_factory=lambda: jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    )
    origin: Origin | None = None  # Only while calls are being explained.
    # Warnings arise while lowering, and point here. Equal calls share the first's trace and line.
    traced_at: Origin | None = dataclasses.field(default=None, compare=False)

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)

    def without_extras(self) -> "Options":
        return self.replace(return_max_logits=False, return_key_weights=False)

    def traced_here(self) -> "Options":
        """Call it inside a `jit`, where a call that is cached pays nothing for it."""
        return self.replace(traced_at=caller())

    @property
    def has_band(self) -> bool:
        return self.left is not None or self.right is not None
