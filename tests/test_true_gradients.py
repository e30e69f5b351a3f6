"""Gradients where flash kernels go wrong: keys that share an offset, and huge logits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fattn._problem.reference import Reference
from tests.helpers import normal
from tests.problems import Case, packing
from tests.routes import BLOCKWISE, HOPPER, PLAIN, on

IDS = packing([500, 24, 300, 130], [1024], tokens=1024)


def offsets(keys=3, values=3, documents=None):
    """One for all tokens, as a projection's bias gives, or else one for each document."""

    def edit(arrays):
        rng = np.random.default_rng(0)
        for name, deviations in (("key", keys), ("value", values)):
            drawn = deviations * rng.normal(size=(5, *arrays[name].shape[-2:]))
            arrays[name] += drawn[0 if documents is None else documents]

    return edit


def with_hidden_garbage(arrays):
    offsets()(arrays)
    arrays["key"][:, 300:] = -50


def with_garbage_behind_a_bias(arrays):
    with_hidden_garbage(arrays)
    arrays["bias"][300:] = -np.inf


def with_outliers(arrays):
    """No query gives them more than a trace of its weight."""
    offsets()(arrays)
    arrays["query"][..., 0] = 1
    arrays["key"][:, 4::64, :, 0] = -500
    arrays["key"][:, 4::64, :, 1] = 0


SHARED = Case("causal", (2,), (1024, 1024), (2, 2), (128, 128), causal=True, edit=offsets())
OFFSET = [
    SHARED,
    *(
        dataclasses.replace(SHARED, name=name, **changes)
        for name, changes in {
            "keys alone": {"edit": offsets(6, 0)},
            "far off": {"edit": offsets(20, 1)},
            "values alone": {"edit": offsets(0, 3)},
            "unmasked": {"causal": False},
            "packed": {"ids": IDS},
            "an offset for each document": {"ids": IDS, "edit": offsets(documents=IDS)},
            "ragged": {"batch": (), "ragged": ([500, 0, 400], [600, 9, 400]), "bottom_right": True},
            "padded": {"kv_lengths": [300, 200], "edit": with_hidden_garbage},
            "masked": {"mask": np.arange(1024) < 300, "edit": with_hidden_garbage},
            "biased": {"bias": (1024,), "edit": with_garbage_behind_a_bias},
            "in ranges": {"key_ranges": [(np.arange(1024) - 500, 1024)]},
            "outliers": {"edit": with_outliers},
            "sinks and a residual": {"sinks": True, "residual": True},
            "grouped, in order": {"heads": (4, 2), "sizes": (64, 64), "reproducible": True},
            "float16": {"dtype": jnp.float16, "sizes": (96, 96)},
            "unlike heads": {"sizes": (192, 128)},
            "wide heads": {"sizes": (256, 256)},
        }.items()
    ),
]


def gradients_and_reference(case, route):
    arrays, data, cotangents = case.inputs()
    found = jax.jit(functools.partial(case.train, implementation=route.implementation))(
        arrays, data, cotangents
    )
    return found, Reference(
        **arrays, dout=cotangents[0], dresidual=cotangents[1], visible=case.visible(data)
    )


@pytest.mark.parametrize("case", OFFSET, ids=str)
@on(PLAIN, BLOCKWISE, HOPPER)
def test_keys_that_share_an_offset(case, route):
    """In norm. The greatest error lies with the first few queries, and would hide the others'."""
    found, reference = gradients_and_reference(case, route)
    exact, naive = reference.compute(), reference.compute(case.dtype)
    for name in ("dquery", "dkey", "dvalue"):
        ours, theirs = (np.linalg.norm(np.float64(x[name]) - exact[name]) for x in (found, naive))
        assert ours <= 2 * theirs, name
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("deviations", [(6, 0), (3, 3), (20, 1), (10, 10)], ids=str)
@on(PLAIN)
def test_autodiff_is_within_one_rounding_whatever_the_offsets(deviations, route):
    case = dataclasses.replace(SHARED, batch=(1,), edit=offsets(*deviations))
    found, reference = gradients_and_reference(case, route)
    exact = reference.compute()["dquery"]
    error = np.linalg.norm(np.float64(found["dquery"]) - exact)
    assert error <= float(jnp.finfo(case.dtype).eps) * np.linalg.norm(exact)


@pytest.mark.parametrize("deviation", [30, 1000, 30000, 1e15])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (128, {"is_causal": True}),
        (64, {"sinks": np.ones(2, np.float32)}),
        (192, {"key_ranges": [(3, 700)], "reproducible": True}),
        (256, {"logits_soft_cap": 1e7}),
    ],
)
@on(PLAIN, BLOCKWISE, HOPPER)
def test_huge_logits(deviation, size, options, route):
    """Each query's weights add up to one, so dvalue and the cotangent have the same sum."""
    if "logits_soft_cap" in options and deviation > 1000:
        options = {"logits_soft_cap": 50.0}  # Logits that tie at a huge cap share no weight out.
    query, key, value, dout = normal(*[(1, 777, 2, size)] * 4)
    query, key = (x * x.dtype.type(deviation) for x in (query, key))
    pull_back = jax.jit(
        lambda *x: jax.vjp(functools.partial(route.attention, **options), *x)[1](dout)
    )
    gradients = [np.float64(x) for x in pull_back(query, key, value)]
    assert all(np.isfinite(x).all() for x in gradients)
    wanted = np.float64(dout).sum(1)
    assert np.linalg.norm(gradients[2].sum(1) - wanted) < 0.03 * np.linalg.norm(wanted)
    route.assert_ran("forward", "backward")
