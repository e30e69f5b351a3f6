"""`return_max_logits`, to float32's accuracy. The table of cases mixes it with other options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
from jax_fattn._check.reference import Reference
from tests.support.helpers import assert_close, normal
from tests.support.problems import Case, packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, every_route, on

SHAPE = {"lengths": (150, 150), "heads": (4, 2), "sizes": (16, 16), "max_logits": True}
attend = functools.partial(jax_fattn.attention, return_max_logits=True)


@pytest.mark.parametrize(
    "case",
    [
        Case("lengths", **SHAPE, causal=True, kv_lengths=[0, 99], sinks=True),
        Case("packed", **SHAPE, ids=packing([100, 3], [150], tokens=150), scale=-0.4),
        Case("ragged", (), **SHAPE, ragged=([9, 0, 100], [140, 7, 3])),
        Case("cap, bias, mask", **SHAPE, cap=2.0, bias=(4, 150, 150), mask=(2, 1, 1, 150)),
        Case("row terms", **SHAPE, bias=(2, 4, 150, 1), mask=(1, 4, 150, 1)),
    ],
    ids=str,
)
@every_route
def test_values(case, route):
    arrays, data, (dout, _) = case.inputs()
    found = jax.jit(lambda *x: case.results(*x, route.implementation))(arrays, data)["max_logits"]
    reference = Reference(
        **arrays, dout=dout, visible=case.visible(data), scale=case.scale, soft_cap=case.cap
    )
    assert (found.shape, found.dtype) == ((*case.batch, 4), np.float32)
    expected = reference.compute(with_gradients=False)["max_logits"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    route.assert_ran("forward")


@every_route
def test_it_has_no_gradient_and_maps(route):
    (x,) = normal((3, 2, 40, 2, 16))

    def loss(x, weight):
        out, peaks = jax.vmap(lambda x: route.attention(x, x, x, return_max_logits=True))(x)
        return out.sum(dtype=np.float32) + weight * peaks.sum(), peaks

    step = jax.jit(jax.grad(loss, has_aux=True))
    (with_it, peaks), (without, _) = step(x, 1e6), step(x, 0.0)
    assert_close(with_it, without)
    np.testing.assert_allclose(peaks, Reference(x, x, x, x).compute()["max_logits"], rtol=1e-5)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    ("query", "key", "shape"),
    [
        ((5, 2, 8), (7, 2, 8), (2,)),
        ((2, 8), (7, 2, 8), (2,)),
        ((2, 8), (1, 7, 2, 8), (2,)),
        ((3, 0, 2, 8), (3, 7, 2, 8), (3, 2)),
        ((3, 5, 2, 8), (3, 0, 2, 8), (3, 2)),
    ],
)
def test_shapes(query, key, shape):
    query, key = normal(query, key)
    out, residual, peaks = attend(query, key, key, return_residual=True)
    assert (out.shape, residual.shape, peaks.shape) == (query.shape, query.shape[:-1], shape)
    assert np.all((peaks == -np.inf) == (0 in (query.size, key.size)))


def test_fp8_counts_its_descale():
    (x,) = normal((9, 2, 16), dtype=jnp.float8_e4m3fn)
    _, peaks = attend(x, x, x, descale=(2.0, 4.0, 9.0))
    np.testing.assert_allclose(peaks, 8 * Reference(x, x, x, x).compute()["max_logits"], rtol=1e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@on(BLOCKWISE, HOPPER_STAND_IN)
def test_it_is_sharded_like_the_query(kind, route):
    (x,) = normal((4, 20, 4, 16))
    mesh = jax.make_mesh((4, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)
    placed = jax.device_put(x, jax.NamedSharding(mesh, P("x", None, "y")))
    _, peaks = jax.jit(lambda x: route.attention(x, x, x, return_max_logits=True))(placed)
    assert peaks.sharding.spec == P("x", "y")
    np.testing.assert_allclose(peaks, Reference(x, x, x, x).compute()["max_logits"], rtol=1e-5)
    route.assert_ran("forward")


def test_it_must_be_a_flag():
    (x,) = normal((5, 2, 8))
    with pytest.raises(TypeError, match="return_max_logits"):
        jax_fattn.attention(x, x, x, return_max_logits="yes")
