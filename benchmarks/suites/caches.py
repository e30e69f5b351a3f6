"""Rows around the serving ones, so that no result hangs on a shape. `--rows` selects them."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from benchmarks.harness.workloads import Workload


def _decode(name: str, batch: int = 32, keys: int = 8192, **changes: Any) -> Workload:
    usual = Workload(name, batch, keys, (32, 8), (128, 128), layout="cache", page_size=16)
    return replace(replace(usual, shortest=keys // 2), **changes)


_FP8 = jnp.float8_e4m3fn
_MLA: dict[str, Any] = {"sizes": (576, 512), "page_size": 64, "shares_pool": True}

GROUPS = {
    "batch": [_decode(f"batch_{n}", n, 8192 if n < 512 else 2048) for n in (1, 4, 17, 100, 512)],
    "group": [_decode(f"group_{n}", heads=(8 * n, 8)) for n in (1, 7, 16)],
    "head size": [_decode(f"size_{n}", sizes=(n, n)) for n in (64, 96, 256)],
    "page size": [_decode(f"pages_{n}", page_size=n) for n in (1, 64)],
    "other caches": [
        *(_decode(f"fp8_{n}", 64, sizes=(n, n), dtype=_FP8) for n in (64, 256)),
        *(_decode(f"mla_{n}", 64, heads=(n, 1), **_MLA) for n in (32, 128)),
        _decode("drafts_16", new_tokens=16),
        _decode("prefill", 1, new_tokens=4096, shortest=None),
        _decode("chunk", 33, 16384, new_tokens=(256,) + (1,) * 32, is_flat=True),
        _decode("decode_again", reproducible=True),
    ],
}
