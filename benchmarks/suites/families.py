"""Rows around the benchmark's, so that no result hangs on a shape. `--rows` selects them."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from benchmarks.harness import masks
from benchmarks.harness.workloads import Workload
from benchmarks.suites.rows import GROUPS as ROWS
from benchmarks.suites.rows import LLAMA


def _of_length(tokens: int, size: int, causal: bool) -> Workload:
    """32k tokens of a model 2,048 wide, or one longer row with fewer heads."""
    heads = 2048 // size // max(tokens // 32768, 1)
    name = f"{'causal' if causal else 'full'}_{size}_{tokens}"
    return Workload(name, max(32768 // tokens, 1), tokens, (heads,) * 2, (size,) * 2, causal=causal)


def _biased(name: str, rows: int, tokens: int, heads: int, size: int, **options: Any) -> Workload:
    return Workload(name, rows, tokens, (heads,) * 2, (size,) * 2, bias=True, **options)


_wide = functools.partial(Workload, dtype=jnp.float32)
_KEYS = masks.random_keys(0.9)
_LENGTHS = (2048, 8192, 32768, 131072)
_PACKED = replace(LLAMA, batch=4, layout="packed")

GROUPS = {
    "short rows": [
        _of_length(n, size, causal)
        for size in (64, 128)
        for causal in (True, False)
        for n in (64, 128, 256, 512)
    ],
    "causal, 128": [_of_length(n, 128, causal=True) for n in _LENGTHS],
    "full, 64": [_of_length(n, 64, causal=False) for n in _LENGTHS],
    "other shapes": [
        _of_length(1024, 128, causal=False),
        _of_length(16384, 64, causal=True),
        _of_length(1024, 256, causal=True),
        replace(_PACKED, name="documents_250", lognormal=(5.0, 1)),
        replace(_PACKED, name="documents_60", lognormal=(4.0, 0.5)),
        Workload("heads_28_4", 3, 5000, (28, 4), (128, 128), causal=True),
        Workload("heads_25", 20, 1000, (25, 25), (64, 64), causal=True),
        Workload("heads_7_1", 5, 3333, (7, 1), (96, 96), causal=True),
        Workload("vit", 256, 197, (12, 12), (64, 64)),
        Workload("cross_128", 1, 512, (24, 24), (128, 128), cross_queries=32768),
        Workload("cross_64", 2, 512, (10, 10), (64, 64), cross_queries=32768),
        _of_length(2048, 32, causal=False),
        _of_length(4096, 80, causal=True),
        _of_length(4096, 96, causal=False),
        Workload(
            "gemma", 2, 8192, (16, 8), (256, 256), causal=True, window=(4095, 0), soft_cap=50.0
        ),
    ],
    "reproducible": [
        replace(w, name=f"{w.name}_again", reproducible=True)
        for w in ROWS["dense"]
        if w.name in ("dit", "gpt2", "mla", "head256", "window", "packed")
    ],
    "biases": [
        _biased("windows_49", 4096, 49, 4, 32),
        _biased("windows_64", 2048, 64, 6, 32),
        _biased("windows_144", 1024, 144, 6, 32),
        _biased("windows_256", 512, 256, 8, 32),
        _biased("pair_128", 128, 128, 4, 32, mask=_KEYS),
        _biased("pair_256_16", 1024, 256, 8, 16, mask=_KEYS),
        _biased("pair_768", 768, 768, 4, 32, mask=_KEYS),
        _biased("beit", 256, 197, 12, 64),
        _biased("t5", 64, 512, 12, 64),
        _biased("bias_causal_128", 4, 4096, 16, 128, causal=True),
        _biased("bias_one_row", 1, 4096, 16, 64),
    ],
    "dropout": [
        Workload("dropout_128", 256, 128, (12, 12), (64, 64), dropout=0.1),
        Workload("dropout_gpt2", 32, 1024, (12, 12), (64, 64), causal=True, dropout=0.1),
        Workload("dropout_4096", 4, 4096, (16, 16), (128, 128), causal=True, dropout=0.1),
        _biased("dropout_t5", 64, 512, 12, 64, dropout=0.1),
    ],
    "float32": [
        _wide("float32_vit", 128, 197, (12, 12), (64, 64)),
        _wide("float32_gpt2", 16, 1024, (12, 12), (64, 64), causal=True),
        _wide("float32_128", 2, 4096, (16, 4), (128, 128), causal=True),
        _wide("float32_full_128", 4, 2048, (8, 8), (128, 128)),
        _wide("float32_32", 32, 512, (8, 8), (32, 32)),
        _wide("float32_pair", 256, 256, (4, 4), (32, 32), bias=True, mask=_KEYS),
    ],
    "other masks": [
        Workload("prefix_64", 8, 2048, (12, 12), (64, 64), mask=masks.prefix(200, 1200)),
        Workload("images_28_4", 3, 5120, (28, 4), (128, 128), mask=masks.images(512, 3, 729)),
        Workload("frames_390", 1, 15616, (12, 12), (128, 128), mask=masks.frames(390)),
        Workload("answers_96", 4, 3072, (16, 2), (96, 96), mask=masks.answers(500, 300)),
        Workload("blocks_64", 1, 16384, (24, 24), (64, 64), mask=masks.blocks(256, 0.25)),
    ],
}
