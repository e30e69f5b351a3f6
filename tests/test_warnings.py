"""Each warning names the argument and the remedy, and points at the user's line."""

import functools

import jax
import numpy as np
import pytest

import jax_fattn
from tests.helpers import normal
from tests.routes import STAND_IN, on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_points_at(warned, function):
    """`function` has one line below its `def`."""
    places = {(x.filename, x.lineno) for x in warned}
    assert places == {(__file__, function.__code__.co_firstlineno + 1)}


def dense(x):
    return jax_fattn.attention(x, x, x)


def ragged(x):
    return jax_fattn.ragged_attention(x[0], x[0], x[0], [0, 2])


def paged(x):
    return jax_fattn.paged_attention(x, x, x, [[0]], [2])


def split(x, strategy):
    return jax_fattn.context_parallel_attention(x, x, x, axis_name="s", strategy=strategy)


def on_two_ranks(function):
    mesh = jax.make_mesh((2,), ("s",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P(None, "s")
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (dense, dense),
        (jax.vmap(dense), dense),
        (ragged, ragged),
        (paged, paged),
        (on_two_ranks(functools.partial(split, strategy="ring")), split),
        (on_two_ranks(functools.partial(split, strategy="all_to_all")), split),
    ],
    ids=["dense", "vmap", "ragged", "paged", "ring", "all_to_all"],
)
@on(STAND_IN)
def test_a_fallback_points_at_the_call_though_it_is_lowered_later(route, function, line):
    (x,) = normal((1, 6, 2, 24), dtype=np.float32)  # A shape that no other test traces.
    with pytest.warns(jax_fattn.FallbackWarning, match="float32") as warned:
        jax.jit(function).lower(x)
    assert_points_at(warned, line)


@on(STAND_IN)
def test_a_fallback_of_the_backward_alone_points_at_the_call(route):
    (x,) = normal((1, 6, 2, 512))
    with pytest.warns(jax_fattn.FallbackWarning, match="up to 256") as warned:
        jax.grad(lambda x: dense(x).sum())(x)
    assert_points_at(warned, dense)
