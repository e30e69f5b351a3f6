"""flash-hog's kernel, which has only the backward of the backward. It follows our own forward."""

import importlib.util
import sys

from benchmarks.harness.workloads import Inputs, Workload
from benchmarks.peers.contenders import ours

TILES = 32, 64  # The first is its own choice.
_WARPS = 4


def backward_of_backward(tile: int, w: Workload, x: Inputs) -> Inputs:
    from jax.experimental import pallas

    triton = importlib.import_module("jax.experimental.pallas.triton")

    # Its `__init__` would patch JAX's own attention, and it calls a function that has moved.
    spec = importlib.util.find_spec("flash_hog")
    assert spec is not None
    sys.modules["flash_hog"] = importlib.util.module_from_spec(spec)
    vars(pallas).setdefault("dot", vars(triton).get("dot"))
    from flash_hog.jax._pallas_gpu_kernel import MaskType, TuningConfig, flash_bwdbwd0

    out, residual = ours(w, x, return_residual=True)
    vectors = x["query"], x["key"], x["value"], out, x["dout"], x["tquery"], x["tkey"], x["tvalue"]
    mask = MaskType.CAUSAL if w.causal else MaskType.NO_MASK
    results = flash_bwdbwd0(
        *vectors, residual.mT, mask, w.sizes[0] ** -0.5, TuningConfig(tile, tile, _WARPS)
    )
    return dict(zip(("query", "key", "value", "dout"), results, strict=True))
