"""Seeded random shapes and mixes of options. `--problems` sets how many each shard draws."""

import dataclasses

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.problems import Case, packing
from tests.routes import BLOCKWISE, CUDNN, HOPPER, STAND_IN, on


@st.composite
def cases(draw):
    # Hypothesis favours simple values, and a generator of ours spreads the problems more evenly.
    seed = draw(st.integers(0, 2**32))
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def maybe(value, chance=0.25):
        return value if rng.random() < chance else None

    def length():
        return int(pick(1, 2, 64, 128, 256, *rng.integers(1, 300, 5)))

    def cut(total, parts):
        return np.diff(np.sort(rng.integers(0, total + 1, parts)), prepend=0).tolist()

    batch, kv_heads = pick((), (1,), (2,), (3,), (2, 2)), pick(1, 2, 3)
    q_len, size = length(), pick(8, 20, 32, 64, 64, 72, 96, 128, 128, 192, 256)
    kv_len, layout = pick(q_len, length()), pick("dense", "dense", "dense", "packed", "ragged")
    case = Case(
        f"random {seed}",
        batch,
        (q_len, kv_len),
        (kv_heads * pick(1, 1, 2, 4), kv_heads),
        (size, pick(size, size, 16, 64, 128, 256)),
        pick(jnp.bfloat16, jnp.float16),
        causal=pick(False, True),
        window=maybe((pick(None, 0, length()), pick(None, 0, length()))),
        bottom_right=pick(False, False, True),
        cap=maybe(4.0),
        sinks=pick(False, False, False, True),
        dropout=maybe(0.25, 0.15) or 0.0,
        residual=pick(False, False, False, True),
        reproducible=pick(False, False, False, True),
    )
    if layout == "ragged":
        parts = pick(1, 3, 9)
        return dataclasses.replace(case, batch=(), ragged=(cut(q_len, parts), cut(kv_len, parts)))
    if layout == "packed":
        ids = packing(*(cut(q_len, 4) for _ in np.ndindex(batch)), tokens=q_len)
        ids = pick(ids, ids, rng.permuted(ids, axis=-1)).reshape(*batch, q_len)
        case = dataclasses.replace(case, lengths=(q_len, q_len), ids=ids)

    def logits_shape():
        return tuple(pick(n, n, 1) for n in (*batch, case.heads[0], *case.lengths))

    return dataclasses.replace(
        case,
        q_lengths=maybe(rng.integers(0, q_len + 1, batch)),
        kv_lengths=maybe(rng.integers(0, case.lengths[1] + 1, batch)),
        bias=maybe(logits_shape()),
        bias_dtype=maybe(jnp.float32),
        mask=maybe(logits_shape()),
    )


def within_reach_of_hopper(case):
    size = 64 if case.sizes[0] <= 64 else 128
    extras = dict.fromkeys(("cap", "bias", "mask"), None) | {"dropout": 0.0, "reproducible": False}
    if case.ids is not None:
        extras |= {"bottom_right": False}
        if case.residual:  # Its cotangent takes cuDNN's backward if the ids are not in runs.
            extras |= {"ids": np.sort(case.ids)}
    return dataclasses.replace(case, sizes=(size, size), **extras)


@pytest.mark.parametrize("shard", range(16))
@on(BLOCKWISE, STAND_IN, CUDNN, HOPPER)
def test_random_problems(route, shard, pytestconfig):
    count = pytestconfig.getoption("problems") or {CUDNN: 20, HOPPER: 8}.get(route, 2)
    seen = set()

    @hypothesis.seed(shard)
    @hypothesis.settings(
        max_examples=count + 1,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases())
    def check(case):
        seen.add(case.name)
        if case.name != "random 0" or shard == 0:  # Every shard's first draw is the same.
            (within_reach_of_hopper(case) if route is HOPPER else case).check(route)

    check()
    assert len(seen) >= count
