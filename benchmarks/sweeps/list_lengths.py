"""From which length on lists of keys beat our dense kernels under the equal mask."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from benchmarks.harness.race import Race
from benchmarks.harness.races import race_of
from benchmarks.harness.workloads import Inputs, Workload
from benchmarks.peers.contenders import Contender, ours
from benchmarks.suites.key_lists import DSA, NSA

_LATENT = replace(DSA, heads=(64, 1), cross_queries=None, causal=True)
# A model with a latent can also give each head keys and values of its own.
_EXPANDED = replace(_LATENT, name="expanded", heads=(64, 64), sizes=(192, 128), shares_pool=False)
_SWEEPS: list[tuple[Workload, tuple[int, ...], dict[str, Contender | None]]] = [
    (_LATENT, (2560, 4096), {"lists": ours, "mask": None}),
    (_LATENT, (8192, 16384, 24576), {"lists": ours}),
    (_EXPANDED, (8192, 16384, 24576), {"mask": None}),
    (NSA, (2048, 4096, 8192), {"lists": ours, "mask": None}),
]


def list_length_races() -> Iterator[Race]:
    for base, lengths, entrants in _SWEEPS:
        for tokens in lengths:
            w = replace(base, name=f"list lengths {base.name} {tokens}", tokens=tokens)
            inputs = functools.partial(_inputs, w)
            for training in (False, True):
                race = race_of(w, {name: x or _masked for name, x in entrants.items()}, training)
                yield replace(race, make_inputs=inputs, copies=1)


def _inputs(w: Workload) -> Inputs:
    assert w.lists is not None
    lists = 1 if w.lists.size == 1 else w.heads[1]
    indices = w.lists.indices(w.batch, w.tokens, w.tokens, lists, causal=True).swapaxes(1, 2)
    named = jnp.zeros((*indices.shape[:-1], w.tokens // w.lists.size), bool)
    own = indices.max(-1, keepdims=True)
    named = jnp.put_along_axis(named, jnp.where(indices < 0, own, indices), True, -1, inplace=False)
    x = replace(w, lists=None).inputs()
    return x | {"key_indices": indices.swapaxes(1, 2), "named": named}


def _masked(w: Workload, x: Inputs) -> Array:
    assert w.lists is not None
    dense = replace(w, lists=None)
    if w.lists.size == 1:
        return ours(dense, x, mask=x["named"])
    blocks = x["named"].repeat(w.heads[0] // w.heads[1], 1)
    return ours(dense, x, block_mask=blocks, block_size=(1, w.lists.size))
