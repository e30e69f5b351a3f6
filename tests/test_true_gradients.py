"""Gradients where flash kernels go wrong. Errors are in norm, and beside unfused attention's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests import hard_inputs
from tests.hard_inputs import offsets, sink
from tests.helpers import assert_close, normal
from tests.problems import Case, packing
from tests.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER,
    HOPPER_STAND_IN,
    PLAIN,
    every_route,
    on,
)

IDS = packing([500, 24, 300, 130], tokens=1024)
BASE = Case("", (1,), (1024, 1024), (2, 2), (128, 128), causal=True, has_wide_logits=True)
SMALL = dataclasses.replace(BASE, lengths=(256, 256), heads=(2, 1), sizes=(64, 64))
FEW_QUERIES = {"lengths": (32, 2048), "heads": (8, 2), "causal": False}


def varied(base, **changes_by_name):
    return [
        dataclasses.replace(base, name=name.replace("_", " "), **changes)
        for name, changes in changes_by_name.items()
    ]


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


def errors_in_norm(case, train, has_tf32=False):
    """Relative ones by result: of `train(arrays, data, cotangents)`, and of unfused attention."""
    arrays, data, cotangents = case.inputs()
    step = functools.partial(jax.jit(train), data=data, cotangents=cotangents)
    reference = dataclasses.replace(case, has_tf32=has_tf32).reference(
        step, arrays, data, cotangents
    )
    found, exact, naive = step(arrays), reference.compute(), reference.compute(case.dtype)
    return {
        name: [
            np.linalg.norm(np.float64(x[name]) - exact[name]) / np.linalg.norm(exact[name])
            for x in (found, naive)
        ]
        for name in ("dquery", "dkey", "dvalue", "dbias")
        if name in found
    }


def assert_as_true_as_unfused(case, train, has_tf32=False):
    errors = errors_in_norm(case, train, has_tf32)
    print(case, *(f"{name} {x:.2%} {y:.2%}" for name, (x, y) in errors.items()), sep=", ")
    assert all(ours <= 2 * theirs for ours, theirs in errors.values()), errors


def training(case, implementation):
    return functools.partial(case.train, implementation=implementation)


@pytest.mark.parametrize("case", INPUTS + OPTIONS, ids=str)
@on(PLAIN, BLOCKWISE, HOPPER)
def test_as_true_as_unfused_attention(case, route):
    assert_as_true_as_unfused(
        case, training(case, None if route.is_hopper else route.implementation)
    )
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
    ("case", "engines"),
    list(
        zip(
            varied(
                dataclasses.replace(BASE, edit=offsets()),
                float32={"dtype": jnp.float32},
                float32_under_a_cap={"dtype": jnp.float32, "cap": 30.0, "edit": sink(11, 200)},
                long_rows={"lengths": (128, 32768), "causal": False},
                widest_heads={"sizes": (512, 512), "lengths": (128, 2048), "causal": False},
                masked_widest_heads={"sizes": (320, 320), "mask": (1024, 1024)},
                wide_float32={"dtype": jnp.float32, "sizes": (192, 192)},
            ),
            [*[("forward", "backward")] * 3, ("forward",), (), ()],
            strict=True,
        )
    ),
    ids=str,
)
@pytest.mark.filterwarnings("ignore:jax_fattn is using its slower")
@on(HOPPER)
def test_every_default_route_on_a_hopper(case, engines, route):
    """`engines` are the directions that our kernels take. XLA has the others."""
    assert_as_true_as_unfused(case, training(case, None), has_tf32=True)
    route.assert_ran(*engines)


def through(attend):
    def train(arrays, data, cotangents):
        (grads,) = jax.vjp(lambda x: attend(**x), arrays)[1](cotangents[0])
        return {f"d{name}": x for name, x in grads.items()}

    return train


def in_two_parts(attend, query, key, value):
    is_early = np.arange(key.shape[-3]) < key.shape[-3] // 3
    parts = (attend(query, key, value, mask=x, return_residual=True) for x in (is_early, ~is_early))
    return jax_fattn.merge(*parts)[0]


def on_a_ring(attend, query, key, value):
    def deal(x):
        return x.reshape(4, 1, -1, *x.shape[-2:])

    ring = functools.partial(
        jax_fattn.context_parallel_attention, axis_name="ranks", strategy="ring", **attend.keywords
    )
    return jax.vmap(ring, axis_name="ranks")(*map(deal, (query, key, value))).reshape(query.shape)


def recomputed(attend, query, key, value):
    return jax.checkpoint(attend)(query, key, value)


def saved_by_name(attend, query, key, value):
    policy = jax.checkpoint_policies.save_only_these_names(jax_fattn.CHECKPOINT_NAME)
    return jax.checkpoint(attend, policy=policy)(query, key, value)


@pytest.mark.parametrize("case", TELLING, ids=str)
@pytest.mark.parametrize("way", [on_a_ring, recomputed, saved_by_name])
@on(BLOCKWISE, HOPPER)
def test_under_the_ring_and_remat(case, way, route):
    attend = functools.partial(
        jax_fattn.attention, is_causal=True, implementation=route.implementation
    )
    assert_as_true_as_unfused(case, through(functools.partial(way, attend)))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("case", TELLING, ids=str)
@on(BLOCKWISE, HOPPER)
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
@on(PLAIN, BLOCKWISE, HOPPER)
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
@on(HOPPER)
def test_a_gradient_does_not_change_the_output(case, route):
    arrays, data, cotangents = case.inputs()
    alone = jax.jit(case.results, static_argnums=2)(arrays, data, "hopper")
    trained = jax.jit(case.train, static_argnums=3)(arrays, data, cotangents, "hopper")
    assert all(np.array_equal(x, trained[name]) for name, x in alone.items())
    route.assert_ran("forward", "backward")


HUGE = [
    (777, 128, {"is_causal": True}),
    (777, 128, {}),
    (777, 64, {"sinks": np.ones(2, np.float32)}),
    (777, 192, {"key_ranges": [(3, 700)], "reproducible": True}),
    (777, 256, {"logits_soft_cap": 1e7}),
    (777, 64, {"bias": np.zeros((777, 777), np.float32)}),
    (64, 32, {"bias": np.zeros((64, 64), np.float32)}),
]


def assert_weights_sum_to_one(attend, query, key, value, dout):
    """Then dvalue and the cotangent have the same sum."""
    pull_back = jax.jit(lambda *x: jax.vjp(attend, *x)[1](dout))
    gradients = [np.float64(x) for x in pull_back(query, key, value)]
    assert all(np.isfinite(x).all() for x in gradients)
    wanted = np.float64(dout).sum(1)
    assert np.linalg.norm(gradients[2].sum(1) - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("deviation", [30, 1000, 30000, 1e15])
@pytest.mark.parametrize(("tokens", "size", "options"), HUGE)
@on(PLAIN, BLOCKWISE, HOPPER)
def test_huge_logits(deviation, tokens, size, options, route):
    """Each key comes 16 times, so that the greatest logits tie."""
    query, key, value, dout = normal(*[(1, tokens, 2, size)] * 4)
    key = key[:, np.arange(tokens) % (tokens // 16)]
    query, key = (x * x.dtype.type(deviation) for x in (query, key))
    if "sinks" in options:
        query, key = abs(query), abs(key)  # Or a sink would take some rows.
    assert_weights_sum_to_one(
        functools.partial(route.attention, **options), query, key, value, dout
    )
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    ("queries", "mask"), [(4, None), (128, np.eye(128, 8192) == 0)], ids=["serving", "masked"]
)
@on(BLOCKWISE, HOPPER)
def test_huge_logits_that_tie_across_the_parts_of_a_row(queries, mask, route):
    query, dout, key, value = normal(*[(1, queries, 2, 64)] * 2, *[(1, 8192, 2, 64)] * 2)
    tied = np.r_[200:215, 8000]
    query, key[:, tied] = abs(query) * query.dtype.type(3e4), 3e4
    attend = functools.partial(jax_fattn.attention, mask=mask, implementation=route.implementation)
    wanted = np.broadcast_to(np.float32(value[:, tied]).mean(1, keepdims=True), query.shape)
    assert_close(attend(query, key, value), wanted)
    assert_weights_sum_to_one(attend, query, key, value, dout)
    route.assert_ran("forward", "backward")


@on(BLOCKWISE, HOPPER_STAND_IN, HOPPER)
def test_huge_logits_that_tie_across_a_ring(route):
    query, key, value, dout = normal(*[(1, 64, 2, 32)] * 4)
    query, key = (x * x.dtype.type(3e4) for x in (query, key[:, np.arange(64) % 3]))
    attend = functools.partial(jax_fattn.attention, implementation=route.implementation)
    assert_weights_sum_to_one(functools.partial(on_a_ring, attend), query, key, value, dout)
    route.assert_ran("forward", "backward")


def with_a_loss_scale(arrays):
    """The logits' gradient is far past float16's range before it is scaled."""
    arrays["dout"] *= 2048
    arrays["value"] *= 16
    arrays["query"] /= 4
    arrays["key"] /= 4


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, dtype=jnp.float16, edit=with_a_loss_scale),
        narrow={},
        usual={"sizes": (128, 128)},
        wide={"sizes": (256, 256), "cap": 30.0},
        short_and_biased={"lengths": (64, 64), "bias": (64, 64), "bias_dtype": jnp.float32},
        biased={"bias": (1, 2, 256, 256), "bias_dtype": jnp.float32},
    ),
    ids=str,
)
@on(PLAIN, BLOCKWISE, HOPPER)
def test_float16_under_a_loss_scale(case, route):
    arrays, data, cotangents = case.inputs()
    found = jax.jit(training(case, route.implementation))(arrays, data, cotangents)
    exact = case.reference(None, arrays, data, cotangents).compute()
    assert max(abs(exact[name]).max() for name in ("dquery", "dkey", "dvalue")) < 60000
    assert_close(found, {name: exact[name] for name in found})
    route.assert_ran("forward", "backward")


def with_large_logits(arrays):
    arrays["query"] *= 8


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, edit=with_large_logits, scale=0.1),
        plain={},
        negative_and_capped={"scale": -0.1, "cap": 50.0},
        biased={"bias": (256, 256), "mask": (256, 256)},
        short_and_biased={"lengths": (64, 64), "bias": (64, 64)},
        few_queries={"lengths": (4, 1024), "causal": False},
    ),
    ids=str,
)
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, HOPPER)
def test_a_traced_scale_is_as_true_as_a_static_one(case, route):
    static, traced = (
        errors_in_norm(x, training(x, route.implementation))
        for x in (case, dataclasses.replace(case, traces_scale=True))
    )
    assert all(ours <= 2 * theirs for ours, theirs in traced.values())
    assert all(traced[name][0] <= 1.15 * error for name, (error, _) in static.items())
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, HOPPER)
def test_one_masked_query_keeps_its_traced_scale_by_default(route):
    case = Case("decoding", (1,), (1, 2048), mask=(2048,), edit=with_large_logits, scale=0.31)
    arrays, data, _ = case.inputs()
    attend = jax.jit(dataclasses.replace(case, traces_scale=True).results, static_argnums=2)
    found = attend(arrays, data | {"scale": np.float32(case.scale)}, None)
    assert_close(found["out"], case.results(arrays, data, "xla")["out"])
    route.assert_ran("forward")


@pytest.mark.parametrize("scale", [1e-4, -1e-7])
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, HOPPER)
def test_the_gradient_of_a_tiny_scale_in_float16(scale, route):
    *arrays, dout = normal(*[(1, 128, 2, 64)] * 4, dtype=np.float16)

    def gradient(attend, dtype):
        inputs = [x.astype(dtype) for x in arrays]
        _, pullback = jax.vjp(lambda s: attend(*inputs, scale=s), np.float32(scale))
        return float(pullback((dout / 1024).astype(dtype))[0])

    with jax.default_matmul_precision("highest"):
        wanted = gradient(jax.nn.dot_product_attention, np.float32)
    assert gradient(route.attention, np.float16) == pytest.approx(wanted, rel=0.02)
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


@every_route
def test_each_mapped_scale_has_its_own_result_and_gradient(route):
    *arrays, dout = normal(*[(2, 96, 2, 32)] * 4)

    def step(attend, dtype, scale):
        inputs = [x.astype(dtype) for x in arrays]
        out, pullback = jax.vjp(lambda s: attend(*inputs, scale=s, is_causal=True), scale)
        return out, pullback(dout.astype(dtype))[0]

    scales = np.float32([0.3, -0.11, 0])
    found = jax.jit(jax.vmap(functools.partial(step, route.attention, dout.dtype)))(scales)
    with jax.default_matmul_precision("highest"):
        wanted = jax.vmap(functools.partial(step, jax.nn.dot_product_attention, np.float32))(scales)
    assert_close(found, wanted)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, batch=(2,), alibi=(2,), trains_alibi=True),
        causal={},
        by_row_and_capped={"alibi": (2, 2), "causal": False, "cap": 5.0, "sinks": True},
        beside_a_bias={"bias": (256, 256), "kv_lengths": [200, 31], "bottom_right": True},
        in_a_window={"lengths": (1024, 1024), "window": (20, 0), "sizes": (16, 16)},
    ),
    ids=str,
)
@every_route
def test_learned_alibi_slopes(case, route):
    case.check(route)


@every_route
def test_learned_alibi_slopes_under_vmap(route):
    *arrays, dout, bias = normal(*[(3, 1, 64, 2, 32)] * 4, (64, 64))
    distance = abs(np.arange(64)[:, None] - np.arange(64))

    def gradient(attend):
        def loss(slopes):
            out = jax.vmap(lambda *x: attend(slopes, *x))(*arrays)
            return (out.astype(np.float32) * dout).sum()

        return jax.jit(jax.grad(loss))(np.float32([0.05, 0.2])).astype(bias.dtype)

    found = gradient(lambda s, *x: route.attention(*x, bias, alibi_slopes=s))
    as_bias = gradient(
        lambda s, *x: jax.nn.dot_product_attention(
            *x, bias[None] - s[:, None, None] * distance[None]
        )
    )
    assert_close(found, as_bias)
    route.assert_ran("forward", "backward")
