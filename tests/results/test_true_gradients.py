"""Gradients where flash kernels go wrong. Errors are in norm, and beside unfused attention's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support import hard_inputs
from tests.support.gradient_errors import BASE, SMALL, errors_in_norm, on_a_ring, training, varied
from tests.support.hard_inputs import offsets, sink
from tests.support.helpers import assert_close, normal
from tests.support.problems import packing
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    on,
)

IDS = packing([500, 24, 300, 130], tokens=1024)
FEW_QUERIES = {"lengths": (32, 2048), "heads": (8, 2), "causal": False}


INPUTS = varied(
    BASE,
    normal={},
    sink={"edit": sink(), "sizes": (64, 64)},
    late_sink={"edit": sink(11, 200), "causal": False},
    ties={"edit": hard_inputs.ties},
    offsets={"edit": offsets()},
    offsets_under_a_cap={"edit": offsets(), "cap": 30.0},
    offsets_under_few_queries={"edit": offsets(), **FEW_QUERIES},
    offset_keys={"edit": offsets(6, 0)},
    offset_values={"edit": offsets(0, 3)},
    far_offset_keys={"edit": offsets(20, 1)},
    rotated_key_bias={"edit": hard_inputs.rotated_key_bias},
    drift={"edit": hard_inputs.drift},
)
TELLING = [case for case in INPUTS if case.name in ("sink", "offsets", "drift")]
OPTIONS = varied(
    dataclasses.replace(BASE, edit=offsets()),
    packed={"ids": IDS, "edit": offsets(documents=IDS)},
    ragged={"batch": (), "ragged": ([500, 0, 400], [600, 9, 400]), "bottom_right": True},
    split_by_a_mask={"lengths": (128, 4096), "causal": False, "mask": (128, 4096)},
    in_ranges={"key_ranges": [(np.arange(1024) - 500, 1024)]},
    biased={"bias": (2, 1024, 1024), "alibi": (2,), "trains_alibi": True},
    short_and_biased={"batch": (8,), "lengths": (64, 64), "sizes": (32, 32), "bias": (2, 64, 64)},
    sinks_and_a_residual={"sinks": True, "residual": True},
    dropout={"dropout": 0.25, "lengths": (512, 512)},
    traced_scale={"traces_scale": True},
    grouped_and_in_order={"heads": (4, 2), "sizes": (64, 64), "reproducible": True},
    float16={"dtype": jnp.float16, "sizes": (96, 96)},
    unlike_heads={"sizes": (192, 128)},
    wide_heads={"sizes": (256, 256)},
)


def assert_as_true_as_unfused(case, train, has_tf32=False):
    errors = errors_in_norm(case, train, has_tf32)
    print(case, *(f"{name} {x:.2%} {y:.2%}" for name, (x, y) in errors.items()), sep=", ")
    assert all(ours <= 2 * theirs for ours, theirs in errors.values()), errors


@pytest.mark.parametrize("case", INPUTS + OPTIONS, ids=str)
@on(PLAIN, BLOCKWISE, OWN)
def test_as_true_as_unfused_attention(case, route):
    assert_as_true_as_unfused(case, training(case, None if route.is_own else route.implementation))
    route.assert_ran("forward", "backward")


@on(CUDNN)
def test_cudnn_is_as_true_on_normal_inputs(route):
    assert_as_true_as_unfused(INPUTS[0], training(INPUTS[0], "cudnn"))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "case",
    varied(
        SMALL,
        sink={"edit": sink()},
        offsets={"edit": offsets(), "sinks": True, "residual": True},
        few_queries={"edit": offsets(), "lengths": (8, 1024), "causal": False},
        short_and_biased={"edit": offsets(), "lengths": (64, 64), "bias": (64, 64)},
        odd_heads={"edit": offsets(), "sizes": (20, 20), "dtype": jnp.float16},
    ),
    ids=str,
)
@on(HOPPER_STAND_IN)
def test_the_remainders_reach_every_handler(case, route):
    assert_as_true_as_unfused(case, training(case, route.implementation))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(BASE, edit=offsets()),
        float32={"dtype": jnp.float32},
        float32_under_a_cap={"dtype": jnp.float32, "cap": 30.0, "edit": sink(11, 200)},
        long_rows={"lengths": (128, 32768), "causal": False},
        widest_heads={"sizes": (512, 512), "lengths": (128, 2048), "causal": False},
        masked_widest_heads={"sizes": (320, 320), "mask": (1024, 1024)},
        wide_float32={"dtype": jnp.float32, "sizes": (192, 192)},
    ),
    ids=str,
)
@on(OWN)
def test_every_default_route(case, route):
    assert_as_true_as_unfused(case, training(case, None), has_tf32=True)
    route.assert_ran("forward", "backward")


def through(attend):
    def train(arrays, data, cotangents):
        (grads,) = jax.vjp(lambda x: attend(**x), arrays)[1](cotangents[0])
        return {f"d{name}": x for name, x in grads.items()}

    return train


def in_two_parts(attend, query, key, value):
    is_early = np.arange(key.shape[-3]) < key.shape[-3] // 3
    parts = (attend(query, key, value, mask=x, return_residual=True) for x in (is_early, ~is_early))
    return jax_fattn.merge(*parts)[0]


def recomputed(attend, query, key, value):
    return jax.checkpoint(attend)(query, key, value)


def saved_by_name(attend, query, key, value):
    policy = jax.checkpoint_policies.save_only_these_names(jax_fattn.CHECKPOINT_NAME)
    return jax.checkpoint(attend, policy=policy)(query, key, value)


@pytest.mark.parametrize("case", TELLING, ids=str)
@pytest.mark.parametrize("way", [on_a_ring, recomputed, saved_by_name])
@on(BLOCKWISE, OWN)
def test_under_the_ring_and_remat(case, way, route):
    attend = functools.partial(
        jax_fattn.attention, is_causal=True, implementation=route.implementation
    )
    assert_as_true_as_unfused(case, through(functools.partial(way, attend)))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("case", TELLING, ids=str)
@on(BLOCKWISE, OWN)
def test_under_merge(case, route):
    """Beside unfused parts, since `merge` gets rounded outputs from any engine."""

    def errors(implementation):
        attend = functools.partial(
            jax_fattn.attention, is_causal=True, implementation=implementation
        )
        return errors_in_norm(case, through(functools.partial(in_two_parts, attend)))

    ours, of_unfused_parts = errors(route.implementation), errors("xla")
    print(case, ours, of_unfused_parts)
    assert all(x <= max(2 * whole, 1.25 * of_unfused_parts[n][0]) for n, (x, whole) in ours.items())
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("form", ["keys", "pairs"])
@on(PLAIN, BLOCKWISE, OWN)
def test_a_forget_gate(form, route):
    arrays, _, (dout, _) = dataclasses.replace(BASE, edit=offsets(0, 1)).inputs()
    gate = -np.log1p(np.exp(-3 - normal((2, 1024), dtype=np.float32)[0]))

    def bias_of(gate):
        total = jnp.cumsum(gate, -1)
        return -total[:, None] + (total[..., None] if form == "pairs" else 0)

    def gradient(attend, dtype):
        def step(gate, dout, *inputs):
            return jax.vjp(lambda x: attend(*inputs, bias_of(x)[None], is_causal=True), gate)[1](
                dout
            )

        inputs = (x.astype(dtype) for x in (dout, *arrays.values()))
        return np.float64(jax.jit(step)(gate, *inputs)[0])

    with jax.default_matmul_precision("highest"):
        exact = gradient(jax.nn.dot_product_attention, np.float32)
    error = np.linalg.norm(gradient(route.attention, dout.dtype) - exact) / np.linalg.norm(exact)
    print(f"forget gate {error:.2%}")
    assert error <= float(jnp.finfo(dout.dtype).eps) / 2
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("deviations", [(6, 0), (3, 3), (20, 1), (10, 10)], ids=str)
@on(PLAIN)
def test_autodiff_is_within_one_rounding_whatever_the_offsets(deviations, route):
    case = dataclasses.replace(BASE, edit=offsets(*deviations))
    error, _ = errors_in_norm(case, training(case, "xla"))["dquery"]
    assert error <= float(jnp.finfo(case.dtype).eps)


@pytest.mark.parametrize("case", [INPUTS[4], *OPTIONS[:3], *OPTIONS[5:8], INPUTS[6]], ids=str)
@on(OWN)
def test_a_gradient_does_not_change_the_output(case, route):
    arrays, data, cotangents = case.inputs()
    alone = jax.jit(case.results, static_argnums=2)(arrays, data, route.implementation)
    trained = jax.jit(case.train, static_argnums=3)(arrays, data, cotangents, route.implementation)
    assert all(np.array_equal(x, trained[name]) for name, x in alone.items())
    route.assert_ran("forward", "backward")


@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
@on(HOPPER_STAND_IN)
def test_a_gradient_does_not_change_the_dropout_of_a_call_that_our_kernels_refuse(route):
    (x,) = normal((*[1] * 7, 32, 2, 64))
    options = {"mask": np.arange(32) % 3 > 0, "dropout_rate": 0.3, "dropout_rng": jax.random.key(0)}

    def attend(x):
        return jax_fattn.attention(x, x, x, **options)

    assert_close(jax.vjp(attend, x)[0], attend(x))
    route.assert_ran()
