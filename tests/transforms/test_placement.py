"""A call is right wherever XLA puts it: over its own operands, on any stream, beside other work."""

import functools
import gc
import pickle
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on, serialize_executable

import jax_fattn
from benchmarks.harness.measure import kernel_launches
from jax_fattn import _native
from tests.support.helpers import assert_close, normal, run_python, with_gradients
from tests.support.routes import CUDNN, OWN, fused_routes, gpu_routes, on, stand_ins

fuses_slices = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="this XLA copies the slices"
)
GRAPHS = {
    "as XLA likes": {},
    "recorded": {"xla_gpu_graph_min_graph_size": 1},
    "not recorded": {"xla_gpu_enable_command_buffer": ""},
}


def random(*shapes, dtype=jnp.bfloat16):
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, x, dtype) for key, x in zip(keys, shapes, strict=True)]


def exported(function, *arrays):
    export = jax.export.export(jax.jit(function), disabled_checks=jax_fattn.export_checks())
    return jax.export.deserialize(export(*arrays).serialize()).call


def key_gradient(attend, y, x):
    return jax.vjp(lambda key: attend(y, key, y), x)[1](y)[0]


# What takes the place of a slice `x`.
UPDATES = {
    "output over key and value": lambda attend, y, x: attend(y, x, x),
    "output over query": lambda attend, y, x: attend(x, y, y, is_causal=True),
    "dkey over key": key_gradient,
    "dquery over dout": lambda attend, y, x: jax.vjp(lambda q: attend(q, y, y), y)[1](x)[0],
}


def check_written_back(update, xs, y, graphs="as XLA likes", source=lambda i: i):
    def loop(xs, y):
        def step(i, xs):
            return lax.dynamic_update_index_in_dim(xs, update(y, xs[source(i)]), i, 0)

        return lax.fori_loop(0, len(xs), step, xs)

    expected = xs
    for i in range(len(xs)):
        expected = expected.at[i].set(jax.jit(update)(y, expected[source(i)]))
    compiled = jax.jit(loop, donate_argnums=0).lower(xs, y).compile(GRAPHS[graphs])
    fusions = re.findall(r"^%dynamic.slice.fusion.*?^}", compiled.as_text(), re.M | re.S)
    assert any(re.search(r" (dynamic-)?slice\(", x) and "-update-slice(" in x for x in fusions)
    for _ in range(3):  # XLA records its CUDA graphs in a later run.
        assert_close(compiled(xs + 0, y), expected)


@fuses_slices
@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("name", UPDATES)
@gpu_routes
def test_a_result_that_is_written_over_an_operand(route, name, graphs):
    xs, y = random((3, 1, 4096, 16, 128), (1, 4096, 16, 128))
    check_written_back(functools.partial(UPDATES[name], route.attention), xs, y, graphs)
    route.assert_ran("forward", *["backward"] * name.startswith("d"))


@fuses_slices
@pytest.mark.parametrize("calls", [1, 2])  # With another in its graph, XLA records a turn later.
@pytest.mark.parametrize("source", [lambda i: 0, lambda i: 2 - i], ids=["first", "second"])
@gpu_routes
def test_a_recorded_loop_that_overlaps_in_one_turn_only(route, source, calls):
    def update(y, x):
        return route.attention(x, y if calls == 1 else route.attention(y, y, x + y), x)

    xs, y = random((3, 1, 4096, 16, 128), (1, 4096, 16, 128))
    check_written_back(update, xs, y, "recorded", source)
    route.assert_ran("forward")


@fuses_slices
@pytest.mark.parametrize("name", ["output over key and value", "dkey over key"])
@on(CUDNN)
def test_the_same_in_an_exported_program(route, name):
    xs, y = random((3, 1, 4096, 16, 128), (1, 4096, 16, 128))
    update = exported(functools.partial(UPDATES[name], route.attention), y, y)
    check_written_back(update, xs, y)
    route.assert_ran("forward", *["backward"] * name.startswith("d"))


@fuses_slices
@on(OWN)
def test_the_same_in_the_portable_and_the_serving_kernels(route):
    xs, y = random((3, 1, 4096, 8, 64), (1, 4096, 8, 64), dtype=jnp.float32)
    check_written_back(lambda y, x: route.attention(y, x, x), xs, y)
    assert set(route.own_calls("portable")) == {"forward"}

    def over_pages(y, pool):
        table = np.arange(256)[None]
        out = jax_fattn.paged_attention(
            y, pool, pool, table, [4096], implementation=route.implementation
        )
        return out.reshape(pool.shape)

    served = route.kernels()[route.decoding_kernel]
    check_written_back(over_pages, *random((3, 256, 16, 16, 128), (1, 4096, 16, 128)))
    assert route.kernels()[route.decoding_kernel] > served


@fuses_slices
@pytest.mark.parametrize("keys", [128, 16384])
@on(OWN)
def test_a_small_result_has_a_buffer_of_its_own_and_needs_no_stages(route, keys):
    xs, y = random((3, 1, 128, 8, 128), (1, keys, 8, 128))

    def step(y, i, xs):
        return lax.dynamic_update_index_in_dim(xs, route.attention(xs[i], y, y), i, 0)

    loop = jax.jit(lambda xs, y: lax.fori_loop(0, 3, functools.partial(step, y), xs))
    compiled = loop.lower(xs, y).compile(GRAPHS["recorded"])
    assert ("_unstaged" in compiled.as_text()) == (jax.local_device_count("cuda") == 1)
    for _ in range(3):
        assert_close(compiled(xs, y), jnp.stack([route.attention(x, y, y) for x in xs]))
    route.assert_ran("forward")


@fuses_slices
@on(OWN)
def test_the_memory_of_a_recorded_copy_is_shared_and_goes_with_its_program(route):
    xs, y = random((8, 1, 4096, 16, 128), (1, 4096, 16, 128))

    def in_use():
        jax.clear_caches()
        gc.collect()
        route.attention(y, y, y).block_until_ready()
        return y.device.memory_stats()["bytes_in_use"]

    def loop(xs, y):
        def step(i, xs):
            return lax.dynamic_update_index_in_dim(xs, route.attention(y, xs[i], xs[i]), i, 0)

        return lax.fori_loop(0, 8, step, xs)

    before = in_use()
    compiled = jax.jit(loop).lower(xs, y).compile(GRAPHS["recorded"])
    for _ in range(3):
        compiled(xs, y).block_until_ready()
    assert y.nbytes <= in_use() - before <= 2 * y.nbytes  # The allocator may round a block up.
    del compiled
    assert in_use() - before < y.nbytes / 2


@pytest.mark.parametrize("tokens", [40, 136])
@pytest.mark.parametrize("operand", range(3))
@stand_ins
def test_each_result_may_lie_over_an_operand(route, operand, tokens):
    """The CPU's compiler does that only if it is told to."""
    arrays, lowering = normal(*[(2, tokens, 1, 16)] * 3), jax.ffi.ffi_lowering
    expected = jax.block_until_ready(jax.jit(with_gradients(route.attention))(*arrays))

    def with_alias(target, *, result_layouts, operand_layouts, **keywords):
        is_recordable = "recordable" in target
        is_backward = "backward" in target or ("portable" in target and len(operand_layouts) > 3)
        aliases = {operand: is_recordable + operand * is_backward}
        if len(operand_layouts[operand]) != len(result_layouts[aliases[operand]]):
            aliases = {}
        layouts = {"operand_layouts": operand_layouts, "result_layouts": result_layouts}
        return lowering(target, operand_output_aliases=aliases, **layouts, **keywords)

    with mock.patch.object(jax.ffi, "ffi_lowering", with_alias):
        compiled = jax.jit(with_gradients(route.attention)).lower(*arrays).compile()
    assert "output_to_operand_aliasing" in compiled.as_text()
    jax.tree.map(np.testing.assert_array_equal, compiled(*arrays), expected)


@fuses_slices
@gpu_routes
def test_a_scan_that_stacks_outputs_copies_nothing(route):
    xs, y = random((3, 1, 4096, 16, 128), (1, 4096, 16, 128))
    scan = jax.jit(lambda xs, y: lax.map(lambda x: route.attention(y, x, x), xs))
    assert_close(scan(xs, y), jnp.stack([route.attention(y, x, x) for x in xs]))
    assert scan.lower(xs, y).compile().memory_analysis().temp_size_in_bytes < y.nbytes / 2
    launches = kernel_launches(lambda: scan(xs, y), 1)
    assert (
        sum(
            bool(re.search("hopper_forward_main|portable_forward|sdpa", name))
            for name, _ in launches
        )
        == 3
    )
    # The loop's counter is copied. A copy of an output would take over 5 microseconds.
    copies = [seconds for name, seconds in launches if "memcpy" in name.lower()]
    assert all(seconds < 5e-6 for seconds in copies), launches
    route.assert_ran("forward")


def on_stream(number, function):
    annotate = getattr(compute_on, "compute_on2", compute_on.compute_on)
    stream = f"gpu_stream:{number}"
    return annotate(function, compute_type=stream, out_memory_spaces=jax.memory.Space.Device)


def check_on_streams(backward, streams, prepare=lambda x: x):
    """Each call has inputs of its own. Stream 0 is the main one."""
    inputs = [prepare(x) for x in random(*[(4, 2048, 32, 128)] * len(streams))]

    def all_at_once(inputs):
        calls = (on_stream(n, backward) if n else backward for n in streams)
        return [call(x) for call, x in zip(calls, inputs, strict=True)]

    compiled = jax.jit(all_at_once).lower(inputs).compile()
    assert all(f'_xla_stream_annotation="{n}"' in compiled.as_text() for n in (1, 2))
    expected = [jax.jit(backward)(x) for x in inputs]
    for _ in range(3):
        for actual, alone in zip(compiled(inputs), expected, strict=True):
            error = jnp.linalg.norm((actual - alone).astype("float32"))
            assert error <= 2**-7 * jnp.linalg.norm(alone.astype("float32"))


def query_gradient(attend, x):
    # XLA cannot compile a `jit` that is nested in `compute_on` and holds a forward.
    with jax.disable_jit():
        return jax.vjp(lambda query: attend(query, x, x), x)[1](x)[0]


@pytest.mark.large
@gpu_routes
def test_backwards_on_two_streams(route):
    def saved(x):
        return jax.vjp(lambda query: route.attention(query, x, x), x)[1], x

    check_on_streams(lambda pair: pair[0](pair[1])[0], (1, 2), saved)
    route.assert_ran("forward", "backward")


@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"reproducible": True, "is_causal": True}], ids=str)
@gpu_routes
def test_steps_on_side_streams_beside_the_main_one(route, options):
    attend = functools.partial(route.attention, **options)
    check_on_streams(functools.partial(query_gradient, attend), (1, 0, 2))
    route.assert_ran("forward", "backward")


@pytest.mark.large
@on(CUDNN)
def test_exported_steps_on_two_streams(route):
    x = jax.ShapeDtypeStruct((4, 2048, 32, 128), jnp.bfloat16)
    check_on_streams(exported(functools.partial(query_gradient, route.attention), x), (1, 2))
    route.assert_ran("forward", "backward")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["instantiate", "prepare"])
@gpu_routes
def test_a_first_run_does_not_wait_for_a_running_kernel(route, stage):
    run_python("-m", "tests.programs.busy_gpu", route.name.upper(), stage)


@fused_routes
def test_a_call_of_another_build_is_refused(route):
    (x,) = normal((1, 24, 2, 16))
    with (
        mock.patch.object(_native, "build_digest", return_value="another"),
        pytest.raises(jax.errors.JaxRuntimeError, match=r"another release.*jax\.export"),
    ):
        jax.jit(lambda x: route.attention(x, x, x, scale=0.123))(x).block_until_ready()
    assert not route.ran()


@gpu_routes
def test_a_serialized_executable_of_this_build_runs(route):
    arrays = jax.device_put(normal(*[(1, 128, 2, 64)] * 3))
    step = jax.jit(with_gradients(route.attention))
    stored = pickle.dumps(serialize_executable.serialize(step.lower(*arrays).compile()))
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(stored))
    results = jax.block_until_ready(loaded(*arrays))
    route.assert_ran("forward", "backward")
    assert_close(results, step(*arrays))
