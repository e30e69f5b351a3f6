"""`override` on JAX's function, and on models that know nothing of us."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import dot_product_attention as imported_early

import jax_fattn
from jax_fattn._problem import errors
from tests.support.helpers import assert_close, normal, run_python
from tests.support.routes import HOPPER_STAND_IN, OWN, on

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")
own_routes = on(HOPPER_STAND_IN, OWN)
QUERY, KEY, VALUE = normal((2, 40, 4, 32), (2, 56, 2, 32), (2, 56, 2, 32))
_RNG = np.random.default_rng(0)


def calls_of(function, *args):
    return len(jax_fattn.explain_calls(function, *args))


def through_jax_nn(x):
    return imported_early(x, x, x, implementation="xla")


@pytest.mark.parametrize(
    "arguments",
    [
        {"implementation": "cudnn", "is_causal": True},
        {"scale": 0.3, "local_window_size": 5, "is_causal": None},
        {"bias": _RNG.normal(size=(4, 40, 56)), "mask": _RNG.random((2, 1, 40, 56)) < 0.5},
        {"bias": _RNG.random((40, 56)) < 0.5, "local_window_size": (9, 2)},
        {"query_seq_lengths": np.int32([40, 7]), "key_value_seq_lengths": np.int32([3, 56])},
    ],
    ids=lambda x: " ".join(x),
)
@own_routes
def test_each_argument_of_jax_nn_means_what_it_did(arguments, route):
    def train(implementation, *arrays):
        given = arguments | ({"implementation": implementation} if implementation else {})
        out, pullback = jax.vjp(lambda *x: jax.nn.dot_product_attention(*x, **given), *arrays)
        return out, pullback(arrays[0])

    with jax.numpy_dtype_promotion("standard"):
        wide = [np.float32(x) for x in (QUERY, KEY, VALUE)]
        expected = jax.jit(functools.partial(train, "xla"))(*wide)
    assert not route.ran()
    with jax_fattn.override(implementation=route.implementation):
        assert_close(jax.jit(functools.partial(train, None))(QUERY, KEY, VALUE), expected)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("row", [slice(None), 0], ids=["batched", "unbatched"])
def test_the_residual_has_the_shape_and_dtype_of_jax_nns_and_no_gradient(row):
    def attend(query):
        return jax.nn.dot_product_attention(query, KEY[row], VALUE[row], return_residual=True)

    expected = attend(QUERY[row])
    with jax_fattn.override(compute_dtype=jnp.float32):
        found = attend(QUERY[row])
        gradient = jax.grad(lambda x: attend(x)[1].astype(jnp.float32).sum())(QUERY[row])
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    assert_close(found, expected)
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_the_residual_of_a_padded_query_is_that_of_jax_nn(dtype):
    arrays = [x.astype(dtype) for x in (QUERY, KEY, VALUE)]
    given = {"query_seq_lengths": np.int32([7, 7]), "return_residual": True}
    expected = jax.nn.dot_product_attention(*arrays, **given)[1]
    with jax_fattn.override():
        found = jax.nn.dot_product_attention(*arrays, **given)[1]
    np.testing.assert_array_equal(found[:, 7:], expected[:, 7:])


def test_traces_inside_and_outside_are_kept_apart_and_reused():
    traces = []

    @jax.jit
    def model(x):
        traces.append(x)
        return through_jax_nn(x)

    plain = model(QUERY)
    for _ in range(2):
        with jax_fattn.override(local_window_size=0, sinks=np.full(4, -np.inf)):
            assert_close(model(QUERY), QUERY)
        with jax_fattn.override(local_window_size=1):
            assert abs(model(QUERY) - QUERY).max() > 0.1
        np.testing.assert_array_equal(model(QUERY), plain)
    assert len(traces) == 3


def test_it_nests_decorates_and_ends_on_an_exception():
    @jax_fattn.override(local_window_size=0)
    def own_value(x):
        return through_jax_nn(x)

    plain = through_jax_nn(QUERY)
    with pytest.raises(KeyError), jax_fattn.override(scale=0.0):
        for _ in range(2):
            assert_close(own_value(QUERY), QUERY)
        means = np.broadcast_to(np.float32(QUERY).mean(1, keepdims=True), QUERY.shape)
        assert_close(through_jax_nn(QUERY), means)
        raise KeyError
    assert calls_of(through_jax_nn, QUERY) == 0
    np.testing.assert_array_equal(through_jax_nn(QUERY), plain)
    assert "is_causal" in inspect.signature(jax.nn.dot_product_attention).parameters


def test_it_holds_for_its_own_thread_alone():
    meeting, model = threading.Barrier(2, timeout=60), jax.jit(through_jax_nn)

    def attend(_):
        meeting.wait()
        out = model(QUERY)
        meeting.wait()
        return out

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        inside = pool.submit(jax_fattn.override(local_window_size=0)(attend), None)
        outside = pool.submit(attend, None)
    assert_close(inside.result(), QUERY)
    np.testing.assert_array_equal(outside.result(), model(QUERY))


async def request(turns, block):
    with block:
        for _ in range(turns):
            await asyncio.sleep(0)
        return through_jax_nn(QUERY)


def serve(*requests):
    async def gather():
        return await asyncio.gather(*requests, return_exceptions=True)

    return asyncio.run(gather())


@pytest.mark.parametrize("is_shared", [False, True])
def test_tasks_that_end_their_blocks_out_of_order_leave_none_on(is_shared):
    first, second = (jax_fattn.override(local_window_size=0) for _ in range(2))
    for out in serve(request(1, first), request(3, first if is_shared else second)):
        assert_close(out, QUERY)
    assert calls_of(through_jax_nn, QUERY) == 0


@pytest.mark.parametrize("other", [jax_fattn.override(scale=0.0), contextlib.nullcontext()])
def test_a_task_is_refused_the_options_of_one_that_awaits(other):
    out, error = serve(request(3, jax_fattn.override(local_window_size=0)), request(1, other))
    assert_close(out, QUERY)
    assert isinstance(error, RuntimeError) and "Another task awaits" in str(error)
    assert calls_of(through_jax_nn, QUERY) == 0


def test_a_block_around_the_event_loop_holds_for_its_tasks():
    with jax_fattn.override(local_window_size=0):
        assert_close(serve(request(1, contextlib.nullcontext()))[0], QUERY)


def test_one_override_can_be_entered_again():
    own_value = jax_fattn.override(local_window_size=0)
    with own_value, jax_fattn.override(scale=0.0):
        with own_value:
            assert_close(through_jax_nn(QUERY), QUERY)
        assert abs(through_jax_nn(QUERY) - QUERY).max() > 0.1
    assert calls_of(through_jax_nn, QUERY) == 0


def test_it_refuses_to_decorate_a_function_whose_body_runs_later():
    def generator():
        yield

    async def coroutine():
        pass

    async def stream():
        yield

    for function in (generator, coroutine, stream):
        with pytest.raises(TypeError, match="cannot decorate a generator or an async function"):
            jax_fattn.override()(function)


def test_a_block_that_ends_on_another_thread_raises():
    def stream():
        with jax_fattn.override():
            yield

    steps = stream()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(next, steps).result()
    with pytest.raises(RuntimeError, match="must end on its own thread"):
        next(steps)


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="override does not take dropout_rate"):
        jax_fattn.override(dropout_rate=0.1)
    with pytest.raises(TypeError, match="no traced scale"):
        jax.jit(lambda x: jax_fattn.override(scale=x))(1.0)
    with jax_fattn.override(scale=1.0), pytest.raises(ValueError, match="scale was given both"):
        jax.nn.dot_product_attention(QUERY, KEY, VALUE, scale=2.0)
    with jax_fattn.override(), pytest.raises(ValueError, match="implementation must be one of"):
        jax.nn.dot_product_attention(QUERY, KEY, VALUE, implementation="triton")


def test_a_window_follows_a_decoded_token():
    mask = (np.arange(56) <= 30).reshape(1, 1, 1, -1)
    with jax_fattn.override(is_causal=True, local_window_size=(4, 0)):
        out = jax.nn.dot_product_attention(QUERY[:, :1], KEY, VALUE, mask=mask)
    assert_close(out, jax.nn.dot_product_attention(QUERY[:, :1], KEY[:, 26:31], VALUE[:, 26:31]))


def test_it_splits_the_tokens_over_an_axis():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    expected = through_jax_nn(QUERY)
    with jax.set_mesh(mesh), jax_fattn.override(axis_name="x"):
        assert "ppermute" in str(jax.make_jaxpr(through_jax_nn)(QUERY))
        assert_close(jax.jit(through_jax_nn)(QUERY), expected)


@own_routes
def test_a_linen_module_trains_and_decodes(route):
    module, (x,) = nn.MultiHeadAttention(2, jnp.bfloat16), normal((2, 6, 64))
    decoder, mask = module.clone(decode=True), nn.make_causal_mask(x[..., 0])
    variables = decoder.init(jax.random.key(0), x)

    @jax.jit
    def run(variables):
        def step(cache, token):
            out, changed = decoder.apply(variables | cache, token[:, None], mutable=["cache"])
            return changed, out[:, 0]

        whole = functools.partial(module.apply, {"params": variables["params"]}, mask=mask)
        out, pullback = jax.vjp(whole, x)
        return (
            out,
            pullback(out),
            jax.lax.scan(step, {"cache": variables["cache"]}, x.swapaxes(0, 1))[1],
        )

    expected = run(variables)
    with jax_fattn.override(implementation=route.implementation):
        assert_close(run(variables), expected)
        assert calls_of(run, variables) == 2
    route.assert_ran("forward", "backward")


def test_custom_einsums_stay_with_flax_and_warn(monkeypatch):
    monkeypatch.setattr(errors, "_reasons_given", set())
    einsums = dict.fromkeys(("qk_attn_weights_einsum", "attn_weights_value_einsum"), jnp.einsum)
    attend = functools.partial(nn.dot_product_attention, KEY, KEY, VALUE, **einsums)
    with (
        jax_fattn.override(),
        pytest.warns(jax_fattn.FallbackWarning, match="leaves a call to flax"),
    ):
        out = attend()
    np.testing.assert_array_equal(out, attend())
    with jax_fattn.override(is_causal=True), pytest.raises(ValueError, match="cannot call"):
        attend()


@pytest.mark.parametrize("groups", [None, 2])
@own_routes
def test_a_keras_layer_trains_and_decodes(groups, route, monkeypatch, tmp_path):
    monkeypatch.setattr(
        os, "environ", os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    )
    import keras

    x = np.float32(normal((2, 12, 64))[0])
    layer = (
        keras.layers.GroupQueryAttention(16, 4, groups)
        if groups
        else keras.layers.MultiHeadAttention(4, 16)
    )
    tokens = keras.Input(x.shape[1:])
    model = keras.Model(tokens, layer(tokens, tokens, use_causal_mask=True))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    start, written = model.get_weights(), np.broadcast_to(np.arange(12) <= 7, (2, 1, 12))

    def run():
        model.set_weights(start)
        losses = [model.train_on_batch(x, x) for _ in range(2)]
        return losses, model.predict_on_batch(x), layer(x[:, 7:8], x, attention_mask=written)

    with jax.default_matmul_precision("highest"):
        expected = run()
        assert not route.ran()
        with jax_fattn.override(implementation=route.implementation):
            found = run()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)
    np.testing.assert_allclose(found[2][:, 0], found[1][:, 7], atol=1e-4)
    route.assert_ran("forward", "backward")


def test_it_needs_no_flax():
    program = """
import sys; sys.modules["flax"] = None
import jax, jax_fattn
x = jax.numpy.ones((1, 4, 1, 8))
with jax_fattn.override():
    print(len(jax_fattn.explain_calls(jax.nn.dot_product_attention, x, x, x)), "call")
"""
    assert "1 call" in run_python("-c", program, JAX_PLATFORMS="cpu")
