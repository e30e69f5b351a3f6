"""Inputs that real models have, and on which flash kernels go wrong. Each is a `Case.edit`."""

import dataclasses

import jax.numpy as jnp
import numpy as np


def _vectors(x, seed, count=()):
    return np.random.default_rng(seed).normal(size=(*count, *x.shape[-2:]))


def offsets(keys=3, values=3, documents=None):
    """One for all tokens, as a projection's bias gives, or else one for each document."""

    def edit(arrays):
        for seed, (name, deviations) in enumerate((("key", keys), ("value", values))):
            drawn = deviations * _vectors(arrays[name], seed, (5,))
            arrays[name] += drawn[0 if documents is None else documents]

    return edit


def sink(lead=11, at=0):
    """The logits of the keys `at` are so far ahead, as a trained sink's are."""

    def edit(arrays):
        query, key = arrays["query"], arrays["key"]
        query[..., 0], key[..., 0] = 8, 0
        key[..., np.minimum(at, key.shape[-3] - 1), :, 0] = lead * key.shape[-1] ** 0.5 / 8

    return edit


def ties(arrays):
    sink(9, [0, 1])(arrays)
    arrays["key"][..., :2, :, :] = arrays["key"][..., :1, :, :]
    arrays["value"] -= 3
    arrays["dout"] -= 0.5


def drift(arrays):
    key = arrays["key"]
    key += np.linspace(0, 8, key.shape[-3])[:, None, None] * _vectors(key, 0)
    offsets(0, 2)(arrays)


def rotated_key_bias(arrays):
    offsets(6, 1)(arrays)
    for x in (arrays["query"], arrays["key"]):
        half = x.shape[-1] // 2
        angle = np.arange(x.shape[-3])[:, None, None] * 1e4 ** -(np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angle)
        x[...] = np.concatenate([turned.real, turned.imag], -1)


def garbage_in_unseen_keys(case):
    """Large and finite, beside offsets that would show it."""
    is_seen = case.visible(case.inputs()[1]).any((-3, -2))[..., None, None]

    def edit(arrays):
        offsets(1, 1)(arrays)
        size = 100 if case.dtype == jnp.float16 else 1e6
        for name in ("key", "value"):
            arrays[name] = np.where(is_seen, arrays[name], size * (1 + arrays[name]))

    return edit


def hardened(case, kind):
    """`kind` is any whole number. One in three leaves the inputs normal."""
    edits = [None, offsets(), sink(), None, ties, drift, None, sink(11, 70), "garbage"]
    edit = edits[kind % len(edits)]
    edit = garbage_in_unseen_keys(case) if edit == "garbage" else edit
    return dataclasses.replace(case, edit=edit, has_wide_logits=edit is not None)
