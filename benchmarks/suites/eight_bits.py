"""Rows with 8-bit products. `--rows` selects them."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from benchmarks.harness.workloads import Workload

_QUANTIZATIONS: Any = "int8", "int8_fp8"
_VIDEO = Workload("video", 1, 16384, (16, 16), (128, 128))
_ROWS = [
    _VIDEO,
    replace(_VIDEO, name="causal", causal=True),
    Workload("long_video", 1, 32760, (12, 12), (128, 128)),
    Workload("long_prompt", 1, 65536, (16, 4), (128, 128), causal=True),
    Workload("head256", 1, 16384, (8, 8), (256, 256)),
    Workload("head64", 1, 17776, (24, 24), (64, 64)),
]

GROUPS = {
    **{
        name: [replace(w, name=f"{w.name}_{name}", quantization=name) for w in _ROWS]
        for name in _QUANTIZATIONS
    },
    "FP8 inputs": [
        replace(w, name=f"{w.name}_e4m3", dtype=jnp.float8_e4m3fn)
        for w in (*_ROWS, Workload("short", 16, 1024, (16, 16), (128, 128), causal=True))
    ],
}
