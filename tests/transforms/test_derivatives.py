"""Forward mode and second derivatives hold in every order, and under every transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_fattn
from jax_fattn._ffi.hardware import named_gpu
from tests.support import stand_in
from tests.support.helpers import count_ops, mesh_of, normal
from tests.support.problems import packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, OWN, PLAIN, STAND_IN, on

X, T = normal((2, 40, 4, 8), (2, 40, 4, 8), dtype=np.float32)
BIAS, SINKS = normal((1, 4, 40, 40), (4,), dtype=np.float32, seed=1)
routes = on(BLOCKWISE, HOPPER_STAND_IN, OWN)
pytestmark = pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def layer(attention, **options):
    """Query, key and value all move, and each in its own way."""
    return lambda x: attention(x, jnp.sin(x), x * x, is_causal=True, **options)


def loss_of(f):
    return lambda x: jnp.sin(f(x)).sum()


def tangent_of(f, t=T):
    return lambda x: jax.jvp(f, [x], [t + 0 * x])[1]


def gradient_of(f):
    return jax.grad(loss_of(f))


def of_two_numbers(transform):
    return lambda f: (
        lambda x: transform(lambda h: jnp.sin(f(x * h[0] + T * h[1])).sum((0, 1, 2)))(jnp.ones(2))
    )


def mean_flow(f):
    def loss(x):
        out, tangent = jax.jvp(f, [x], [T])
        return jnp.square(out - lax.stop_gradient(tangent)).sum()

    return jax.grad(loss)


def transposed_twice(f):
    return lambda x: jax.linear_transpose(jax.vjp(f, x)[1], x)((jnp.asarray(T),))


def by_its_direction(f):
    return lambda x: jax.grad(loss_of(lambda t: jax.jvp(gradient_of(f), [x], [t])[1]))(T)


def by_its_cotangent(f):
    def product(x, dout):
        return jax.jvp(lambda x: jax.vjp(f, x)[1](dout)[0], [x], [T])[1]

    return lambda x: jax.grad(loss_of(functools.partial(product, x)))(T)


ORDERS = {
    "jvp": tangent_of,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](T),
    "jacfwd": of_two_numbers(jax.jacfwd),
    "hessian": of_two_numbers(jax.hessian),
    "jacrev of grad": of_two_numbers(lambda f: jax.jacrev(jax.grad(loss_of(f)))),
    "jvp of grad": lambda f: tangent_of(gradient_of(f)),
    "grad of grad": lambda f: gradient_of(gradient_of(f)),
    "grad of jvp": lambda f: gradient_of(tangent_of(f)),
    "jvp of jvp": lambda f: tangent_of(tangent_of(f), X),
    "mean flow": mean_flow,
    "transposed twice": transposed_twice,
    "by its direction": by_its_direction,
    "by its cotangent": by_its_cotangent,
}
USUAL = {name: ORDERS[name] for name in ("jvp", "jvp of grad", "grad of grad", "grad of jvp")}


def assert_alike(actual, expected):
    for x, y in zip(*map(jax.tree.leaves, jax.block_until_ready((actual, expected))), strict=True):
        assert np.linalg.norm(np.asarray(x) - np.asarray(y)) <= 2e-4 * np.linalg.norm(y)


def plain(**options):
    return layer(jax_fattn.attention, implementation="xla", **options)


def assert_own_kernels(route, *directions):
    assert not route.is_own or all(route.own_calls()[x] for x in directions)


@routes
@pytest.mark.parametrize("order", ORDERS)
def test_each_order_of_modes_matches_jax_nn(route, order):
    ours, theirs = (
        ORDERS[order](layer(f)) for f in (jax_fattn.attention, jax.nn.dot_product_attention)
    )
    assert_alike(jax.jit(ours)(X), jax.jit(theirs)(X))
    assert_own_kernels(route, "tangent")


@on(PLAIN, BLOCKWISE)
def test_they_need_no_jit(route):
    ours, theirs = (
        ORDERS["grad of grad"](layer(x)) for x in (route.attention, jax.nn.dot_product_attention)
    )
    assert_alike(ours(X), theirs(X))
    with jax.disable_jit():
        assert_alike(tangent_of(layer(route.attention))(X), tangent_of(plain())(X))


def saving(f):
    names = jax.checkpoint_policies.save_only_these_names(jax_fattn.CHECKPOINT_NAME)
    return jax.checkpoint(f, policy=names)


WRAPPERS = {
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum(0),
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "checkpoint": jax.checkpoint,
    "a saved name": lambda f: lambda x: lax.scan(saving(lambda x, _: (f(x), None)), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x.sum() < 1e9, f, jnp.cos, x),
}


@on(HOPPER_STAND_IN)
@pytest.mark.parametrize("order", USUAL)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_each_transformation(route, wrapper, order):
    options = {"sinks": SINKS} if wrapper == "scan" else {"bias": BIAS}
    ours, theirs = (
        USUAL[order](WRAPPERS[wrapper](f))
        for f in (layer(route.attention, **options), plain(**options))
    )
    assert_alike(jax.jit(ours)(X), jax.jit(theirs)(X))
    assert_own_kernels(route, "tangent")


def ring_of_two(**options):
    own = layer(jax_fattn.context_parallel_attention, axis_name="x", **options)
    return jax.shard_map(own, mesh=mesh_of(x=2), in_specs=P(None, "x"), out_specs=P(None, "x"))


@on(HOPPER_STAND_IN)
@pytest.mark.parametrize("outer", [tangent_of, gradient_of])
@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("moves_twice", [False, True])
def test_scanned_layers_differentiated_twice(route, outer, is_ring, moves_twice):
    """The inner gradient may be that of a weight alone, which attention never sees."""

    def derivative(attend):
        def layers(weight, x):
            def step(carry, _):
                x, total = carry
                out = attend(weight * x if moves_twice else x)
                return (out, total + jnp.sin(weight * out)), None

            return lax.scan(step, (x, jnp.zeros_like(x)), length=2)[0][1].sum()

        return jax.jit(outer(lambda x: jax.grad(layers)(jnp.full_like(x, 0.7), x)))(X)

    ours = ring_of_two(sinks=SINKS) if is_ring else layer(route.attention, sinks=SINKS)
    assert_alike(derivative(ours), derivative(plain(sinks=SINKS)))
    assert_own_kernels(route, "tangent" if moves_twice or outer is tangent_of else "backward")


@routes
@pytest.mark.parametrize("name", ["bias", "sinks", "alibi_slopes", "scale", "table"])
def test_a_mapped_tangent_of_what_the_rows_share(route, name):
    given = {"bias": BIAS, "scale": np.float32(0.3)}.get(name, SINKS)

    def jacobians(attention):
        def attend(h):
            x = given * h[0] + h[1] * given**2
            options = (
                {"score_mod": lambda s, b, h, q, k: s + x[(k - q) % 4]}
                if name == "table"
                else {name: x}
            )
            return jax.vmap(layer(attention, **options))(X[:, None]).sum((0, 1, 2, 3))

        return jax.jit(lambda h: (jax.jacfwd(attend)(h), jax.hessian(loss_of(attend))(h)))(
            jnp.ones(2)
        )

    expected = jacobians(functools.partial(jax_fattn.attention, implementation="xla"))
    assert_alike(jacobians(jax_fattn.attention), expected)
    assert_own_kernels(route, "tangent")


@on(HOPPER_STAND_IN)
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Auto, P("x", None, "y")),
        (AxisType.Explicit, P("x", None, "y")),
        (AxisType.Explicit, P("x", "y")),
        (AxisType.Manual, P("x")),
        ("partial", P("x", None, "y")),
    ],
    ids=["auto", "explicit", "explicit tokens", "manual", "partial"],
)
def test_under_each_sharding(route, kind, spec):
    def derivatives(f, x, t):
        return tangent_of(f, t)(x), tangent_of(gradient_of(f), t)(x), gradient_of(gradient_of(f))(x)

    f = layer(route.attention, sinks=SINKS)
    expected = jax.jit(functools.partial(derivatives, plain(sinks=SINKS)))(X, T)
    with jax.set_mesh(
        mesh_of(AxisType.Auto if kind == AxisType.Auto else AxisType.Explicit, x=2, y=4)
    ):
        if kind not in (AxisType.Auto, AxisType.Explicit):
            names = {"x"} if kind == "partial" else {"x", "y"}
            f = jax.shard_map(f, in_specs=P("x"), out_specs=P("x"), axis_names=names)
        placed = jax.device_put((X, T), spec)
        compiled = jax.jit(functools.partial(derivatives, f)).lower(*placed).compile()
        assert_alike(compiled(*placed), expected)
    assert_own_kernels(route, "tangent", "second")
    assert (
        spec[1:2] == ("y",)
        or kind == "partial"
        or count_ops(compiled, "all-gather") == {"all-gather": 0}
    )


IDS = packing([9, 1, 25], [40], tokens=40)
RINGS = {
    "ring": {"is_causal": True},
    "ring, unmasked": {},
    "ring, a window": {"local_window_size": (12, 3), "logits_soft_cap": 2.0},
    "ring, packed, a table": {"is_causal": True},
    "all_gather": {"is_causal": True},
    "all_to_all": {"is_causal": True},
}


@on(HOPPER_STAND_IN)
@pytest.mark.parametrize("name", RINGS)
def test_context_parallelism(route, name):
    def attend(attention, x, ids, sinks):
        options = RINGS[name] | {"sinks": sinks}
        if "packed" in name:
            options |= {
                "segment_ids": ids,
                "score_mod": lambda s, b, h, q, k: s + sinks[abs(q - k) % 4],
            }
        return attention(x, jnp.sin(x), x * x, **options)

    def derivatives(f):
        def of_both(pair):
            return f(pair[0], IDS, pair[1])

        def along(g):
            return lambda pair: jax.jvp(g, [pair], [(jnp.asarray(T), jnp.asarray(SINKS[::-1]))])[1]

        orders = [along(of_both), along(gradient_of(of_both))]
        if name == "ring":
            orders += [gradient_of(along(of_both)), along(along(of_both))]
        return jax.jit(lambda pair: [g(pair) for g in orders])((X, SINKS))

    ours = functools.partial(
        jax_fattn.context_parallel_attention, axis_name="x", strategy=name.partition(",")[0]
    )
    tokens = P(None, "x")
    split = jax.shard_map(
        functools.partial(attend, ours),
        mesh=mesh_of(x=4),
        in_specs=(tokens, tokens, P()),
        out_specs=tokens,
    )
    whole = functools.partial(attend, functools.partial(jax_fattn.attention, implementation="xla"))
    assert_alike(derivatives(split), derivatives(whole))
    assert_own_kernels(route, "tangent", *["second"] * ("table" not in name))


@on(BLOCKWISE, OWN)
def test_a_ring_over_the_axis_of_a_vmap(route):
    def ring(x):
        own = layer(
            jax_fattn.context_parallel_attention, axis_name="x", implementation=route.implementation
        )
        return jax.vmap(own, 1, 1, "x")(x.reshape(2, 2, 20, 4, 8)).reshape(x.shape)

    for order in ("jvp", "grad of grad"):
        assert_alike(jax.jit(ORDERS[order](ring))(X), jax.jit(ORDERS[order](plain()))(X))
    assert_own_kernels(route, "tangent", "second")


@on(BLOCKWISE, OWN)
def test_a_ring_in_which_no_logit_moves(route):
    def ring(x, sinks):
        own = layer(jax_fattn.context_parallel_attention, axis_name="x", sinks=sinks)
        return jax.vmap(own, 1, 1, "x")(x.reshape(2, 2, 20, 4, 8)).reshape(x.shape)

    def product(f):
        gradient = jax.grad(lambda x, sinks: jnp.sin(f(x, sinks)).sum(), (0, 1))
        return jax.jit(lambda x: jax.jvp(functools.partial(gradient, x), [SINKS], [SINKS])[1])(X)

    assert_alike(product(ring), product(lambda x, sinks: plain(sinks=sinks)(x)))
    assert_own_kernels(route, "second")


def calls_in(function):
    """Those that XLA keeps, by their target or their pass."""
    x = jax.ShapeDtypeStruct((2, 512, 4, 64), jnp.bfloat16)
    text = jax.jit(function).lower(x).compile().as_text()
    lines = (x for x in text.splitlines() if 'custom_call_target="jax_fattn' in x)
    return sorted(re.findall(r"(hopper_(?:for|back)ward|(?<=PASS )\w+)", x)[0] for x in lines)


@on(HOPPER_STAND_IN)
def test_each_derivative_runs_only_the_kernels_that_it_needs(route):
    both = ["hopper_backward", "hopper_forward"]

    def f(x):
        return jax_fattn.attention(x, x, x)

    def stopped(x):
        out, tangent = jax.jvp(f, [x], [x])
        return out - lax.stop_gradient(tangent)

    assert calls_in(gradient_of(f)) == both
    assert calls_in(gradient_of(stopped)) == [*both, "tangent"]
    assert calls_in(lambda x: jax.jvp(f, [x], [x])) == ["hopper_forward", "tangent"]
    product = calls_in(lambda x: jax.jvp(gradient_of(f), [x], [x])[1])
    assert product == ["hopper_forward", "tangent", "tangent", "tdkeys", "tdquery"]


@on(HOPPER_STAND_IN)
def test_a_tangent_that_is_zero_reaches_no_kernel(route):
    x = X.astype(jnp.bfloat16)
    text = jax.jit(tangent_of(lambda v: route.attention(x, x, v), x)).lower(x).as_text()
    assert re.findall(r"MOVES_(\w+)", text) == ["VALUE"]


@on(BLOCKWISE, HOPPER_STAND_IN)
@pytest.mark.parametrize("order", ["jvp", "jvp of grad", "grad of grad", "jvp of jvp"])
def test_memory_is_linear(route, order):
    def temporaries(tokens):
        f = layer(jax_fattn.attention)
        for step in reversed(order.split(" of ")):
            f = gradient_of(f) if step == "grad" else tangent_of(f, jnp.bfloat16(1))
        x = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.bfloat16)
        return jax.jit(f).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(131072) < 4.5 * temporaries(32768)


@on(BLOCKWISE)
def test_a_third_derivative_is_refused_only_if_it_is_used(route):
    def curvature(attention):
        return ORDERS["jvp of grad"](layer(attention))

    with pytest.raises(TypeError, match='For a third, pass implementation="xla"'):
        gradient_of(curvature(route.attention))(X)
    ours, theirs = (
        jax.grad(lambda x, f=f: (x * lax.stop_gradient(curvature(f)(x))).sum())
        for f in (route.attention, jax.nn.dot_product_attention)
    )
    assert_alike(jax.jit(ours)(X), jax.jit(theirs)(X))


@on(STAND_IN)
@pytest.mark.parametrize("order", ["jvp", "jacfwd", "grad of grad", "hessian"])
def test_cudnn_says_to_leave_the_implementation_out(route, order):
    f = layer(route.attention)
    with pytest.raises(TypeError, match="leave implementation out"):
        ORDERS[order](lambda x: f(x.astype(jnp.bfloat16)).astype(x.dtype))(X)


def test_the_dropout_of_cudnn_is_refused_and_not_drawn_otherwise():
    def attend(x, **options):
        return jax_fattn.attention(
            x, x, x, dropout_rate=0.1, dropout_rng=jax.random.key(0), **options
        )

    x = jax.ShapeDtypeStruct((2, 512, 4, 64), jnp.bfloat16)
    with stand_in.active(named_gpu("B200")):
        with pytest.raises(jax_fattn.UnsupportedError, match='implementation="portable"'):
            jax.jit(lambda x: jax.jvp(attend, [x], [x])).lower(x)
        portable = functools.partial(attend, implementation="portable")
        assert (
            "portable_tangents" in jax.jit(lambda x: jax.jvp(portable, [x], [x])).lower(x).as_text()
        )


def test_a_score_mod_with_no_tangent_gets_a_remedy():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dx: (dx * jnp.cos(x),))
    f = layer(jax_fattn.attention, score_mod=lambda s, *_: sine(s))
    with pytest.raises(jax_fattn.UnsupportedError, match=r"Make that a jax\.custom_jvp"):
        ORDERS["grad of grad"](f)(X)


def test_a_tangent_can_be_exported():
    function = jax.jit(ORDERS["jvp of grad"](layer(jax_fattn.attention)))
    stored = jax.export.export(function, platforms=["cpu"])(X).serialize()
    assert_alike(jax.export.deserialize(stored).call(X), ORDERS["jvp of grad"](plain())(X))
