"""Rows with a `score_mod` or a `mask_mod`. `--rows` selects them."""

from dataclasses import replace

from benchmarks.harness import masks, scores
from benchmarks.harness.workloads import Workload
from benchmarks.suites import rows

_ENCODER = Workload("plain_64", 2, 4096, (16, 16), (64, 64))
_DECODER = Workload("plain_128", 2, 8192, (16, 4), (128, 128), causal=True)
_VIDEO = Workload("video", 1, 21 * 30 * 52, (12, 12), (128, 128))
_NEIGHBOURS = masks.neighbourhood((21, 30, 52), (9, 13, 13), box=(4, 4, 4))

GROUPS = {
    "without functions": [_ENCODER, _DECODER, _VIDEO],
    "score functions": [
        replace(_ENCODER, name="relative", score=scores.relative(128)),
        replace(_ENCODER, name="grid", score=scores.grid(64)),
        replace(_DECODER, name="forgetting", score=scores.FORGETTING),
        replace(_DECODER, name="slopes", score=scores.SLOPES),
        replace(_DECODER, name="temperature", score=scores.TEMPERATURE),
        replace(_DECODER, name="squashed", score=scores.SQUASHED),
    ],
    "mask functions": [
        *(replace(w, name=f"{w.name}_mod", is_mask_mod=True) for w in rows.GROUPS["masks"]),
        replace(_VIDEO, name="video_mod", mask=_NEIGHBOURS, is_mask_mod=True),
    ],
}
