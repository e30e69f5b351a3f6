"""On a host with several kinds of GPU, each call is routed for the one that runs it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jax_fattn
from jax_fattn._ffi import hardware
from tests.support import stand_in
from tests.support.helpers import assert_close, normal, with_gradients

# The CPU's devices are of the kind "cpu", and are not the first.
HOST = {"first": hardware.named_gpu("A100"), "cpu": stand_in.H100}


@pytest.fixture
def mixed_host():
    with stand_in.active(), mock.patch.object(hardware, "local_gpus", lambda: HOST):
        jax.clear_caches()
        yield
    jax.clear_caches()


def on_a_mesh(function, axis_type, is_mapped):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])

    def run(*arrays):
        with jax.set_mesh(mesh):
            step = jax.shard_map(function, in_specs=P("x"), out_specs=P("x"))
            return jax.jit(step if is_mapped else function)(*jax.device_put(arrays, P("x")))

    return run


WAYS = {
    "jit": jax.jit,
    "eager": lambda f: f,
    "vmap": lambda f: jax.jit(jax.vmap(f)),
    "checkpoint": lambda f: jax.jit(jax.checkpoint(f)),
    "automatic mesh": lambda f: on_a_mesh(f, jax.sharding.AxisType.Auto, False),
    "explicit mesh": lambda f: on_a_mesh(f, jax.sharding.AxisType.Explicit, False),
    "shard_map": lambda f: on_a_mesh(f, jax.sharding.AxisType.Auto, True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_call_gets_the_engine_of_its_own_device(mixed_host, way, has_bias):
    arrays = normal(*[(2, 64, 2, 16)] * 3, *[(2, 2, 64, 64)] * has_bias)

    def train(implementation, *arrays):
        attend = functools.partial(jax_fattn.attention, implementation=implementation)
        out, pullback = jax.vjp(attend, *arrays)
        return out, *pullback(arrays[0])

    assert_close(WAYS[way](functools.partial(train, None))(*arrays), train("xla", *arrays))
    assert {call.split()[0] for call in stand_in.own_calls()} >= {"forward", "backward"}
    assert not stand_in.plans()


def test_one_function_is_lowered_for_each_device(mixed_host):
    step, (x,) = jax.jit(lambda x: jax_fattn.attention(x, x, x)), normal((1, 64, 2, 16))
    with mock.patch.object(hardware, "local_gpu", wraps=hardware.local_gpu) as asked:
        for device in jax.devices("cpu")[:2]:
            step(jax.device_put(x, device))
    assert asked.call_args_list == [mock.call("cpu")] * 2


def test_a_host_of_one_kind_adds_nothing_to_a_program():
    x = jax.ShapeDtypeStruct((1, 64, 2, 16), jnp.bfloat16)
    with stand_in.active():
        assert "per_device" not in str(jax.make_jaxpr(with_gradients(jax_fattn.attention))(x, x, x))
