"""Rows whose queries list their keys. `--rows` selects them."""

from dataclasses import replace

from benchmarks.harness.key_lists import Lists
from benchmarks.harness.workloads import Workload

DSA = Workload(
    "dsa", 1, 16384, (128, 1), (576, 512), cross_queries=2048, shares_pool=True, lists=Lists(2048)
)
NSA = Workload("nsa", 1, 16384, (64, 4), (128, 128), causal=True, lists=Lists(16, 64))

GROUPS = {
    "lists of keys": [
        DSA,
        replace(DSA, name="dsa_64", heads=(64, 1)),
        replace(
            DSA,
            name="dsa_v4",
            tokens=10240,
            cross_queries=8192,
            heads=(64, 1),
            sizes=(512, 512),
            lists=Lists(640),
        ),
        replace(DSA, name="dsa_common", lists=Lists(2048, common=128)),
        replace(DSA, name="dsa_weights", lists=Lists(2048, weights=True)),
        replace(DSA, name="dsa_again", reproducible=True),
        NSA,
        replace(NSA, name="nsa_common", lists=Lists(16, 64, common=1)),
        replace(NSA, name="nsa_weights", lists=Lists(16, 64, weights=True)),
        replace(NSA, name="nsa_again", reproducible=True),
        replace(NSA, name="blocks_128", tokens=12000, lists=Lists(16, 128)),
        replace(
            NSA, name="blocks_4", tokens=8192, heads=(16, 2), sizes=(256, 256), lists=Lists(512, 4)
        ),
    ]
}
