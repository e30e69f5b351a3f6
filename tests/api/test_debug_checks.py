"""`jax.debug_nans` and `jax.debug_infs` report what a call returns, and nothing inside it."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal
from tests.support.routes import BLOCKWISE, CUDNN, PLAIN, on, primitive_routes

(X,) = normal((2, 8, 2, 16))
LARGE = np.full_like(X, 1e20)


@contextlib.contextmanager
def both_checks():
    with jax.debug_nans(True), jax.debug_infs(True):
        yield


def padded(route, x, **options):
    return route.attention(x, x, x, query_seq_lengths=[8, 3], **options)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"]
)
@on(BLOCKWISE)
def test_a_nan_in_the_forward_is_reported(route, transform):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*jax_fattn_forward"):
        transform(lambda x: padded(route, x).sum())(LARGE)


@on(BLOCKWISE)
def test_a_nan_in_the_backward_is_reported(route):
    _, pullback = jax.vjp(functools.partial(padded, route), X)
    dout = jnp.full_like(X, 3e38)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*jax_fattn_backward"):
        pullback(dout)


@primitive_routes
def test_queries_with_no_key_pass_in_a_gradient_outside_jit(route):
    def loss(x, sinks):
        return padded(route, x, sinks=sinks).sum()

    arrays, jitted = (X, np.float32([1, 2])), jax.jit(loss)
    expected = jax.grad(jitted, (0, 1))(*arrays)  # Traced before the checks are on.
    with both_checks():
        for function in (loss, jitted):
            assert_close(jax.grad(function, (0, 1))(*arrays), expected)
    route.assert_ran("forward", "backward")


@on(PLAIN, CUDNN)
def test_a_forward_passes_with_jit_disabled(route):
    pool = np.concatenate([X, np.full_like(X[:1], np.nan)])  # No sequence uses the last page.
    arrays = jax.device_put((X, pool, pool, np.int32([[0, 2], [1, 2]]), np.int32([8, 3])))
    paged = functools.partial(jax_fattn.paged_attention, implementation=route.implementation)
    expected = padded(route, X), paged(*arrays)
    with both_checks(), jax.disable_jit():
        assert_close((padded(route, X), paged(*arrays)), expected)


def test_merge_passes_with_a_part_that_saw_no_key():
    live = jnp.asarray(X), jnp.ones(X.shape[:-1])
    dead = jnp.zeros_like(X), jnp.full(X.shape[:-1], -jnp.inf)
    with both_checks():
        assert_close(jax_fattn.merge(live, dead), live)


@on(BLOCKWISE)
def test_a_returned_infinity_is_reported(route):
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="inf"):
        padded(route, X, return_residual=True)
