"""What outlives a process: exported programs, and the compilation cache."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_fattn
from jax_fattn._ffi.hardware import named_gpu
from tests.programs import exported
from tests.support import stand_in
from tests.support.helpers import ROOT, assert_close, normal, run_python, with_gradients
from tests.support.routes import HOPPER, HOPPER_STAND_IN, STAND_IN, cudnn_routes, on

STORED = ROOT / "tests" / "stored"
TARGETS = ("forward_v1", "backward_v1", "paged_v1", "forward_v2")
ATTRIBUTES = {
    *("operands", "shared_axes", "scale", "left", "right", "bottom_right", "soft_cap"),
    *("dropout_rate", "reproducible", "mask_padding", "prefers_hopper", "trusts_padding"),
    *("other_capacities", "mapped_dims", "launch_block"),
}


def platform_of(route):
    return "cuda" if route.needs_gpu else "cpu"


@cudnn_routes
def test_programs_of_every_release_still_run(route):
    paths = sorted(STORED.glob(f"v?-{platform_of(route)}.exported"))
    assert len(paths) == 2
    for path in paths:
        results = exported.stored(path.stem).call(*exported.ARGUMENTS)
        assert_close(
            results, jax.jit(exported.program, static_argnums=0)("xla", *exported.ARGUMENTS)
        )
    # The second version's unbiased backwards prefer our own.
    assert route.ran() == {("forward", "cudnn"), ("backward", "cudnn"), ("backward", "hopper")}


@on(HOPPER_STAND_IN, HOPPER)
def test_v1_reaches_our_own_backward(route):
    program = exported.stored(f"v1-hopper-{platform_of(route)}")
    function, arguments = exported.LARGE
    assert_close(program.call(*arguments), jax.jit(function, static_argnums=0)("xla", *arguments))
    assert route.ran() == {("forward", "cudnn"), ("backward", "hopper")}


def test_a_new_export_prefers_our_own_backward_and_does_not_name_it():
    text = export.deserialize(bytearray(exported.serialized("cuda", *exported.LARGE))).mlir_module()
    assert text.count("prefers_hopper = true") == text.count("@jax_fattn_backward_v1") > 0
    assert "hopper_backward" not in text and "hopper_forward" not in text


def test_v1_prefers_our_own_backward_only_on_a_hopper():
    program = exported.stored("v1-hopper-cpu")
    with stand_in.active(named_gpu("B200")):
        jax.block_until_ready(program.call(*exported.LARGE[1]))
        assert not stand_in.own_calls() and any("backward" in x for x in stand_in.plans())


def test_new_exports_hold_the_frozen_targets_and_attributes():
    text = export.deserialize(bytearray(exported.serialized("cuda"))).mlir_module()
    calls = re.findall(r"custom_call @(jax_fattn\w+).*?backend_config = \{(.*?)\}", text)
    assert {name for name, _ in calls} == {f"jax_fattn_{x}" for x in TARGETS}
    assert all(set(re.findall(r"(\w+) = ", attributes)) == ATTRIBUTES for _, attributes in calls)
    assert len(jax_fattn.export_checks()) == len(TARGETS)


@cudnn_routes
@pytest.mark.slow
def test_export_runs_in_another_process(route, tmp_path):
    path = tmp_path / "program"
    path.write_bytes(exported.serialized(platform_of(route)))
    run_python("-m", "tests.programs.exported", "run", platform_of(route), path)


@cudnn_routes
@pytest.mark.slow
def test_a_second_process_hits_the_compilation_cache(route, tmp_path):
    arguments = "-m", "tests.programs.exported", "cache", platform_of(route), tmp_path
    assert [run_python(*arguments).split()[-1] for _ in range(2)] == ["miss", "hit"]


def test_lowering_for_cuda_needs_no_gpu():
    x = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)
    train = jax.jit(with_gradients(functools.partial(jax_fattn.attention, implementation="cudnn")))
    text = train.trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "forward_v1" in text and "backward_v1" in text
    assert "reduce_precision" not in text  # cuDNN's output is not rounded again.


def test_one_export_serves_both_platforms():
    arrays = normal(*[(1, 32, 2, 16)] * 3)
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": jax_fattn.export_checks()}
    program = export.export(jax.jit(jax_fattn.attention), **options)(*arrays)
    assert "jax_fattn_forward_v1" in program.mlir_module()
    assert_close(program.call(*arrays), jax_fattn.attention(*arrays))


@pytest.mark.parametrize("shape", ["b, 32, 2, 16", "b, t, 2, 16"])
@on(STAND_IN)
def test_symbolic_shapes(route, shape):
    def train(implementation, x):
        attend = functools.partial(
            jax_fattn.attention, is_causal=True, implementation=implementation
        )
        out, pullback = jax.vjp(attend, x, x[..., ::-1], x)
        return out, pullback(x)

    abstract = jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.bfloat16)
    function = jax.jit(functools.partial(train, "cudnn"))
    program = export.export(function, disabled_checks=jax_fattn.export_checks())(abstract)
    (x,) = normal((3, 32, 2, 16))
    assert_close(program.call(x), train("xla", x))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("shape", ["3, 96, 2, 16", "b, 96, 2, 16", "3, 32 * t, 2, 16"])
@cudnn_routes
def test_every_form_of_mask_is_exported(route, shape):
    def train(implementation, x, reach):
        token, block = jnp.arange(x.shape[1]), jnp.arange(x.shape[1] // 32)
        attend = functools.partial(
            jax_fattn.attention,
            mask=(token[:, None] + token[None]) % 5 > 0,
            key_ranges=[(0, 4), (token - 50, token + 9)],
            block_mask=block[:, None] != block[None] + 1,
            block_size=32,
            segment_ids=token // 70,
            kv_segment_ids=token // 60,
            local_window_size=(reach, None),
            implementation=implementation,
        )
        out, pullback = jax.vjp(attend, x, x[..., ::-1], x)
        return out, pullback(x)

    abstract = jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.bfloat16)
    options = {"platforms": [platform_of(route)], "disabled_checks": jax_fattn.export_checks()}
    program = export.export(jax.jit(functools.partial(train, None)), **options)(abstract, 40)
    (x,) = normal((3, 96, 2, 16))
    assert_close(export.deserialize(program.serialize()).call(x, 40), train("xla", x, 40))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("blocks_of", [lambda t: (t + 15) // 16, lambda t: -(-t // 16)])
def test_a_symbolic_count_of_blocks(blocks_of):
    def attend(x):
        blocks = jnp.arange(blocks_of(x.shape[0])) != 1
        return jax_fattn.attention(x, x, x, block_mask=blocks, block_size=16)

    abstract = jax.ShapeDtypeStruct(export.symbolic_shape("t, 2, 16"), jnp.bfloat16)
    (x,) = normal((40, 2, 16))
    assert_close(export.export(jax.jit(attend))(abstract).call(x), attend(x))


@on(STAND_IN)
def test_a_symbolic_count_of_sequences(route):
    def train(implementation, x, bounds):
        attend = functools.partial(
            jax_fattn.ragged_attention, cu_seqlens_q=bounds, implementation=implementation
        )
        return with_gradients(attend)(x, x[..., ::-1], x)

    (x,), bounds = normal((64, 2, 64)), np.int32([0, 9, 50, 64])
    abstract = jax.ShapeDtypeStruct(export.symbolic_shape("n", constraints=["n >= 2"]), jnp.int32)
    function = jax.jit(functools.partial(train, None))
    program = export.export(function, disabled_checks=jax_fattn.export_checks())(x, abstract)
    assert_close(program.call(x, bounds), train("xla", x, bounds))
    route.assert_ran("forward", "backward")


@on(STAND_IN)
def test_a_sharded_export(route):
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4]
    )
    arrays = jax.device_put(normal(*[(4, 32, 2, 16)] * 3), jax.NamedSharding(mesh, jax.P("x")))
    program = export.export(jax.jit(jax_fattn.attention), disabled_checks=jax_fattn.export_checks())
    out = export.deserialize(program(*arrays).serialize()).call(*arrays)
    assert_close(out, jax_fattn.attention(*map(np.asarray, arrays), implementation="xla"))
    assert all("batch=1 " in plan for plan in route.plans())
