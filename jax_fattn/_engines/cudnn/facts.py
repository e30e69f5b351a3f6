"""What the table of limits knows of a call, and the form of its rules."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_fattn._ffi.hardware import Hardware, Version


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the table knows of a call. The batch is absent: it differs by shard."""

    dtype: Any
    q_len: int
    kv_len: int
    qk_dim: int
    v_dim: int
    group: int = 1
    q_heads: int = 1  # They are counted before any sharding.
    backward: bool = False
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    padding_mask: bool = False
    ragged: bool = False
    page_size: int | None = None
    bias_dtype: Any = None
    dbias: bool = False
    mask: bool = False
    segment_ids: bool = False
    soft_cap: bool = False
    dropout: bool = False
    shared_dropout: bool = False
    reproducible: bool = False
    # Set only by rewrites.
    separate_dbias: bool = False
    head_parts: int = 1
    trusts_padding: bool = False

    @property
    def widest(self) -> int:
        return max(self.qk_dim, self.v_dim)

    @property
    def narrowest(self) -> int:
        return min(self.qk_dim, self.v_dim)

    @property
    def has_addend(self) -> bool:
        return self.bias_dtype is not None or self.mask

    @property
    def may_modify_scores(self) -> bool:
        """Whether the graph may spell out its masks: see `NeedsScoreModifier` in graph.cc."""
        is_bias_split = self.dbias and self.bias_dtype != self.dtype
        has_two_addends = is_bias_split or (self.bias_dtype is not None and self.mask)
        is_shifted = self.bottom_right and (self.has_addend or self.dropout)
        return self.soft_cap or self.segment_ids or has_two_addends or is_shifted

    @property
    def logits_bytes(self) -> int:
        """What cuDNN stores for one query head; zero unless it keeps the logits' gradient."""
        stores = self.backward and (self.dbias or self.reproducible)
        return 2 * self.q_len * self.kv_len if stores else 0


@dataclasses.dataclass(frozen=True)
class Rule:
    """`applies` on `archs` from cuDNN `since` until `fixed`. It has a `rewrite` or a `remedy`."""

    name: str
    applies: Callable[[Facts], bool]
    why: str  # Formatted with the facts, as `f`.
    rewrite: Callable[[Facts], dict[str, Any]] | None = None
    remedy: str = ""
    archs: range | tuple[int, ...] = range(1000)
    since: Version = (0, 0, 0)
    fixed: Version = (99, 0, 0)
    spared: tuple[Version, ...] = ()  # Releases in between that have the fix.
    is_silent: bool = False  # cuDNN may give a wrong result, crash or hang, rather than refuse.
    is_assumption: bool = False  # The rewrite is only safe where it is known to hold.

    def covers(self, hardware: Hardware) -> bool:
        if hardware.arch is None or hardware.cudnn is None:
            is_on_h100 = 90 in self.archs and self.since <= (9, 19, 0) < self.fixed
            # A workaround is right on any GPU. Another GPU's refusal would leave all to XLA.
            is_workaround = self.is_silent and self.rewrite is not None
            return is_workaround or (is_on_h100 and not self.is_assumption)
        is_affected = self.since <= hardware.cudnn < self.fixed
        return hardware.arch in self.archs and is_affected and hardware.cudnn not in self.spared
