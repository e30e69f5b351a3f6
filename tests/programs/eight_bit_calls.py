"""Attends in 8 bits over rows that end inside a tile, for a sanitizer."""

import numpy as np

import jax_fattn
from jax_fattn import _native
from jax_fattn._engines.hopper.forward_tilings import Tiling
from tests.support.eight_bits import CALLS, attend, draw, stored
from tests.support.routes import tuned


def main():
    three = Tiling(3, 128, 2, 2, 2, holds_query=False)
    for mode, size, call, *tiling in (
        ("int8", 128, "packing", Tiling(2, 128, 2, 2, 2, holds_query=True)),
        ("int8", 256, "lengths"),
        ("int8_fp8", 128, "lengths", three),
        ("int8_fp8", 64, "shuffled ids"),
        ("e4m3", 128, "lengths", three),
        ("e5m2", 64, "few queries over many keys"),
    ):
        lengths, options = CALLS[call]
        with tuned(*tiling, first="eight bits"):
            # A large scale has FP8's dot products made again.
            arrays = stored(mode, draw(2, lengths, (2, 1), size))
            out, _ = attend(mode, arrays, **options, scale=1.0)
        assert np.isfinite(out).all()
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    main()
