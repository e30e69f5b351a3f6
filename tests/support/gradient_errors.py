"""Problems and measures that the tests of gradients share."""

import dataclasses
import functools

import jax
import numpy as np

import jax_fattn
from tests.support.problems import Case

BASE = Case("", (1,), (1024, 1024), (2, 2), (128, 128), causal=True, has_wide_logits=True)
SMALL = dataclasses.replace(BASE, lengths=(256, 256), heads=(2, 1), sizes=(64, 64))


def varied(base, **changes_by_name):
    return [
        dataclasses.replace(base, name=name.replace("_", " "), **changes)
        for name, changes in changes_by_name.items()
    ]


def errors_in_norm(case, train, has_tf32=False):
    """Relative ones by result: of `train(arrays, data, cotangents)`, and of unfused attention."""
    arrays, data, cotangents = case.inputs()
    step = functools.partial(jax.jit(train), data=data, cotangents=cotangents)
    reference = dataclasses.replace(case, has_tf32=has_tf32).reference(
        step, arrays, data, cotangents
    )
    found, exact, naive = step(arrays), reference.compute(), reference.compute(case.dtype)
    return {
        name: [
            np.linalg.norm(np.float64(x[name]) - exact[name]) / np.linalg.norm(exact[name])
            for x in (found, naive)
        ]
        for name in ("dquery", "dkey", "dvalue", "dbias")
        if name in found
    }


def training(case, implementation):
    return functools.partial(case.train, implementation=implementation)


def on_a_ring(attend, query, key, value):
    def deal(x):
        return x.reshape(4, 1, -1, *x.shape[-2:])

    ring = functools.partial(
        jax_fattn.context_parallel_attention, axis_name="ranks", strategy="ring", **attend.keywords
    )
    return jax.vmap(ring, axis_name="ranks")(*map(deal, (query, key, value))).reshape(query.shape)
