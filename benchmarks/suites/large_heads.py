"""Rows with head sizes above 256. `--rows` selects them."""

from dataclasses import replace

from benchmarks.harness.workloads import Workload

_GEMMA4 = Workload("gemma4", 1, 8192, (16, 2), (512, 512), causal=True)

GROUPS = {
    "large heads": [
        _GEMMA4,
        replace(_GEMMA4, name="gemma4_packed", layout="packed"),
        Workload("ungrouped_512", 2, 3000, (12, 12), (512, 512), causal=True),
        Workload("vae_4096", 4, 4096, (1, 1), (512, 512)),
        Workload("vae_16384", 1, 16384, (1, 1), (512, 512)),
        *(replace(_GEMMA4, name=f"head{x}", sizes=(x, x)) for x in (264, 320, 448)),
        replace(_GEMMA4, name="latent", heads=(16, 1), sizes=(576, 512)),
    ]
}
