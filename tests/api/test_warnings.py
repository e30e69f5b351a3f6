"""Each warning names the argument and the remedy, and points at the user's line."""

import functools
import warnings

import jax
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal
from tests.support.routes import STAND_IN, on, tuned

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

(X,) = normal((2, 8, 2, 16), dtype=np.float32)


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
    mesh = jax.make_mesh(
        (2,), ("s",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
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
    (x,) = normal((1, 6, 2, 264), dtype=np.float32)  # A shape that no other test traces.
    with pytest.warns(jax_fattn.FallbackWarning, match="float32") as warned:
        jax.jit(function).lower(x)
    assert_points_at(warned, line)


@on(STAND_IN)
def test_a_fallback_of_the_backward_alone_points_at_the_call(route):
    (x,) = normal((1, 6, 2, 512))
    only_decoding = tuned(without=("hopper", "portable"))
    with only_decoding, pytest.warns(jax_fattn.FallbackWarning, match="up to 256") as warned:
        jax.grad(lambda x: dense(x).sum())(x)
    assert_points_at(warned, dense)


def attend(x=X, **options):
    return jax_fattn.attention(x, x, x, **options)


def test_flash_attentions_open_window_gives_zeros_and_one_warning_for_a_line():
    with pytest.warns(UserWarning, match=r"local_window_size=\(-1, -1\) hides every key"):
        assert not np.any(attend(local_window_size=(-1, -1)))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("default")
        for _ in range(3):
            attend(local_window_size=(-1, -1))
    assert len(warned) == 1
    assert_points_at(warned, attend)


@pytest.mark.parametrize("window", [-1, (4, -1), np.int32([-1, 0]), (2, -3)], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        attend,
        functools.partial(jax_fattn.ragged_attention, X[0], X[0], X[0], [0, 8]),
        functools.partial(jax_fattn.paged_attention, X, X, X, [[0], [1]], [8, 8]),
        lambda **options: on_two_ranks(
            lambda x: jax_fattn.context_parallel_attention(
                x, x, x, axis_name="s", strategy="all_to_all", **options
            )
        )(X),
    ],
    ids=["dense", "ragged", "paged", "all_to_all"],
)
def test_every_entry_point_warns_of_a_negative_window(call, window):
    with pytest.raises(UserWarning, match=r"local_window_size.*pass None"):
        jax.eval_shape(lambda: call(local_window_size=window))


def test_a_window_with_one_traced_side_warns_of_the_other():
    with pytest.raises(UserWarning, match=r"local_window_size=\(traced, -1\)"):
        jax.eval_shape(lambda left: attend(local_window_size=(left, -1)), 3)


@pytest.mark.parametrize("is_table_traced", [False, True])
def test_paged_lengths_beyond_the_table_are_clamped_with_a_warning(is_table_traced):
    def decode(table, lengths):
        return jax_fattn.paged_attention(X[:, :1], X, X, table, lengths)

    table, beyond = np.int32([[0], [1]]), functools.partial(decode, lengths=[9, 3])
    with pytest.warns(UserWarning, match=r"key_value_seq_lengths has 9.*8 keys.*more") as warned:
        out = (jax.jit(beyond) if is_table_traced else beyond)(table)
    assert_close(out, decode(table, [8, 3]))
    assert_points_at(warned, decode)


@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", np.float32)])
def test_three_axes_are_heads_with_a_warning_if_they_could_be_the_batch(name, dtype):
    given = np.stack([np.tri(8), np.tri(8).T]).astype(dtype)
    with pytest.warns(UserWarning, match=rf"as \[heads, .*{name}\[..., None, :, :\]") as warned:
        out = attend(**{name: given})
    assert_close(out, attend(**{name: given[None]}))
    assert_points_at(warned, attend)


def test_a_key_mask_warns_if_there_are_as_many_rows_as_queries():
    with pytest.raises(UserWarning, match=r"as \[queries, keys\].*mask\[..., None, None, :\]"):
        attend(X[:, :2], mask=np.ones((2, 2), bool))


def test_the_error_for_a_mask_without_heads_names_the_axis():
    with pytest.raises(ValueError, match=r"axis for the heads: mask\[..., None, :, :\]"):
        attend(np.zeros((3, 8, 2, 16), np.float32), mask=np.ones((3, 8, 8), bool))


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((2,), {"local_window_size": (None, -1)}),
        ((2,), {"local_window_size": (5, -2)}),
        ((2,), {"mask": np.ones((1, 8, 8), bool), "bias": np.ones((8, 8))}),
        ((2,), {"mask": np.ones((2, 1, 8, 8), bool)}),
        ((3,), {"bias": np.ones((2, 8, 8))}),
        ((1,), {"mask": np.ones((1, 8), bool)}),
        ((), {"mask": np.ones((2, 8, 8), bool)}),
    ],
)
def test_what_has_one_meaning_gives_no_warning(batch, options):
    x = jax.ShapeDtypeStruct((*batch, 8, 2, 16), np.float32)
    assert jax.eval_shape(functools.partial(attend, **options), x).shape == x.shape
