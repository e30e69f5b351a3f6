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
    q_heads: int = 1  # Before any sharding.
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
    key_mask: bool = False  # The mask has one value for each key, and the scale is moderate.
    # Set only by rewrites.
    separate_dbias: bool = False
    mask_as_feature: bool = False
    head_parts: int = 1
    trusts_padding: bool = False

    @property
    def widest(self) -> int:
        return max(self.qk_dim, self.v_dim)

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
    is_silent: bool = False  # cuDNN would give a wrong result or crash, rather than refuse.
    is_assumption: bool = False  # Only safe where it is known to hold.

    def covers(self, hardware: Hardware) -> bool:
        if hardware.arch is None or hardware.cudnn is None:
            is_on_h100 = 90 in self.archs and self.since <= (9, 19, 0) < self.fixed
            return self.is_silent or (is_on_h100 and not self.is_assumption)
        return hardware.arch in self.archs and self.since <= hardware.cudnn < self.fixed
