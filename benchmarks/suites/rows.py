"""The benchmark's rows, as data. `--rows` names another module like this one."""

import functools
from dataclasses import replace

import jax.numpy as jnp

from benchmarks.harness import masks
from benchmarks.harness.workloads import Workload

_masked = functools.partial(Workload, batch=2, tokens=8192, heads=(16, 4), sizes=(128, 128))
_paged = functools.partial(Workload, heads=(32, 8), sizes=(128, 128), layout="cache", page_size=16)

LLAMA = Workload("llama", 2, 8192, (32, 8), (128, 128), causal=True)
DECODE = Workload("decode", 32, 8192, (32, 8), (128, 128), layout="cache")
_MIXED = _paged("mixed", 64, 8192, new_tokens=(1024,) * 2 + (1,) * 62, shortest=2048)

GROUPS = {
    "dense": [
        LLAMA,
        Workload("dit", 2, 4608, (24, 24), (128, 128)),
        Workload("gpt2", 64, 1024, (12, 12), (64, 64), causal=True),
        Workload("mla", 2, 4096, (32, 32), (192, 128), causal=True),
        Workload("head256", 2, 8192, (8, 4), (256, 256), causal=True),
        replace(LLAMA, name="window", window=(1023, 0)),
        Workload("softcap", 2, 8192, (16, 8), (128, 128), causal=True, soft_cap=50.0),
        replace(LLAMA, name="packed", batch=4, layout="packed", lognormal=(6.4, 1)),
        Workload("long", 1, 262144, (1, 1), (64, 64)),
    ],
    "options": [
        Workload("padded", 128, 512, (16, 16), (64, 64), layout="padded", shortest=64),
        Workload("siglip", 32, 1024, (16, 16), (72, 72)),
        Workload("sinks", 2, 8192, (64, 8), (64, 64), causal=True, window=(127, 0), sinks=True),
        replace(LLAMA, name="reproducible", reproducible=True),
        Workload("bias", 8, 2048, (16, 16), (64, 64), bias=True),
        Workload("pair", 384, 384, (4, 4), (32, 32), bias=True, mask=masks.random_keys(0.9)),
        Workload("dropout", 64, 512, (12, 12), (64, 64), dropout=0.1),
        Workload("float32", 2, 4096, (16, 16), (64, 64), dtype=jnp.float32),
    ],
    "masks": [
        replace(LLAMA, name="flaxmask", causal=False, mask=masks.causal()),
        _masked("mask_window", mask=masks.window(1024)),
        _masked("mask_prefix", mask=masks.prefix(1024, 4096)),
        _masked("mask_images", mask=masks.images(1024, count=7, size=256)),
        _masked("mask_frames", mask=masks.frames(1024)),
        _masked("mask_answers", mask=masks.answers(prompt=2048, size=768)),
        _masked("mask_blocks", mask=masks.blocks(128, share=0.11)),
    ],
    "serving": [
        DECODE,
        _paged("decode_one", 1, 131072),
        _paged("decode_skewed", 64, 32768, lognormal=(7.3, 1.2)),
        _paged("decode_window", 128, 8192, window=(1023, 0)),
        _paged("speculative", 32, 8192, new_tokens=4, shortest=4096),
        _MIXED,
        replace(_MIXED, name="mixed_flat", is_flat=True),
        _paged(
            "mla_decode", 64, 8192, heads=(16, 1), sizes=(576, 512), page_size=64, shares_pool=True
        ),
        _paged("decode_fp8", 64, 8192, dtype=jnp.float8_e4m3fn),
    ],
}
