"""A score_mod and a mask_mod under JAX's transformations and every way to shard."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_fattn
import jax_fattn.flax
from benchmarks.suites.ranks import STRATEGIES
from tests.support.context_parallel import check_over_ranks
from tests.support.helpers import assert_close, count_ops, mesh_of, normal, with_gradients
from tests.support.mod_cases import SCORES, mixed
from tests.support.problems import Case, packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, OWN, PLAIN, on

SHAPE = {"lengths": (140, 140), "heads": (6, 2), "sizes": (16, 8)}
CASES = [
    Case("relative", (4,), **SHAPE, functions=mixed("relative", "prefix")),
    Case("forgetting", (4,), **SHAPE, causal=True, functions=mixed("forgetting", "by head")),
    Case("three at once", (4,), **SHAPE, functions=mixed("three at once", None)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Auto, P("x", None, "y")),
        (AxisType.Explicit, P("x", None, "y")),
        (AxisType.Explicit, P("y", "x")),
    ],
    ids=["auto", "explicit", "explicit tokens"],
)
@on(HOPPER_STAND_IN)
def test_sharding_changes_no_index(route, kind, spec, case):
    arrays, data, cotangents = case.inputs()
    specs = {name: spec if x.ndim == 4 else P() for name, x in arrays.items()}
    with jax.set_mesh(mesh_of(kind, x=4, y=2)):
        placed = jax.device_put((arrays, data, cotangents), (specs, P(), spec))
        step = jax.jit(case.train, static_argnums=3).lower(*placed, route.implementation).compile()
        results = jax.device_get(step(*placed))
    case.compare(lambda _: results, arrays, data, cotangents)
    route.assert_ran("forward", "backward")
    if spec[1] is None:
        gathers = [x for x in step.as_text().splitlines() if " all-gather" in x]
        assert not [x for x in gathers if "bf16" in x.split("=")[1].split("(")[0]]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@on(HOPPER_STAND_IN)
def test_a_table_may_be_sharded_too(route, kind):
    def attend(x, gate):
        def score(s, b, h, q, k):
            is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
            whole = jax.sharding.reshard(gate, P()) if is_explicit else gate
            return s + whole[b, h, q] - whole[b, h, k]

        return route.attention(x, x, x, score_mod=score, is_causal=True)

    inputs = *normal((4, 140, 2, 16)), *normal((4, 2, 140), dtype=np.float32)
    train = jax.jit(with_gradients(attend))
    expected = train(*inputs)
    with jax.set_mesh(mesh_of(kind, x=4, y=2)):
        placed = jax.device_put(inputs, (P("x", None, "y"), P("x", "y")))
        cotangent = jax.device_put(normal(inputs[0].shape, seed=99)[0], P("x", None, "y"))
        out, pullback = jax.vjp(jax.jit(attend), *placed)
        assert_close((out, *pullback(cotangent)), expected)


def test_an_error_says_how_to_index_a_sharded_table():
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=4, y=2)):
        x, gate = jnp.zeros((4, 9, 2, 16)), jax.device_put(np.zeros((4, 9)), P("x"))
        with pytest.raises(Exception, match=r"in score_mod.*reshard"):
            jax_fattn.attention(x, x, x, score_mod=lambda s, b, h, q, k: s + gate[0][k])


@on(HOPPER_STAND_IN, BLOCKWISE)
def test_inside_shard_map_the_indices_are_the_shards(route):
    def attend(x, gate, table):
        def score(s, b, h, q, k):
            return s + gate[b, q] - gate[b, k] + table[h, jnp.clip(k - q, -3, 3)]

        return route.attention(x, x, x, score_mod=score, mask_mod=lambda b, h, q, k: gate[b, k] < 1)

    inputs = *normal((4, 140, 2, 16)), *normal((4, 140), (2, 7), dtype=np.float32)
    split = jax.shard_map(
        attend, mesh=mesh_of(x=4), in_specs=(P("x"), P("x"), P()), out_specs=P("x")
    )
    step = jax.jit(with_gradients(split))
    assert_close(step(*inputs), jax.jit(with_gradients(attend))(*inputs))
    assert count_ops(step.lower(*inputs).compile(), "all-gather") == {"all-gather": 0}


IDS = packing([30, 1, 90], [140], [9, 9], [70, 70], tokens=140)


@pytest.mark.parametrize(
    "case", [*CASES, Case("packed", (4,), **SHAPE, ids=IDS, functions=mixed("grid", None))], ids=str
)
@pytest.mark.parametrize("strategy", STRATEGIES)
@on(HOPPER_STAND_IN)
def test_context_parallelism_changes_no_index(route, strategy, case):
    spec = P(None, "tokens")
    split = functools.partial(
        jax.shard_map, mesh=mesh_of(tokens=4), in_specs=(spec, P()), out_specs=spec
    )
    check_over_ranks(case, strategy, route, split)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@on(HOPPER_STAND_IN)
def test_the_flax_adapter_takes_a_table_into_its_shard_map(route, kind):
    def attend(options, x, table):
        functions = mixed("relative", "window").arguments({"w": table})
        return jax_fattn.flax.make_attention_fn(**options)(x, x, x, **functions)

    inputs = *normal((2, 160, 2, 16)), *normal((2, 41), dtype=np.float32)
    expected = jax.jit(with_gradients(functools.partial(attend, {})))(*inputs)
    with jax.set_mesh(mesh_of(kind, rows=2, tokens=4)):
        tokens = P("rows", "tokens")
        placed = jax.device_put(inputs, (tokens, P()))
        out, pullback = jax.vjp(
            jax.jit(functools.partial(attend, {"axis_name": "tokens"})), *placed
        )
        assert_close(
            (out, *pullback(jax.device_put(normal(out.shape, seed=99)[0], tokens))), expected
        )


def layer(route, x, table):
    functions = mixed("relative", "window").arguments({"w": table})
    return route.attention(x, x, x, **functions)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_vmap_inside_and_outside_a_gradient(route, axes):
    inputs = *normal((3, 2, 150, 2, 16)), *normal((3, 2, 41), dtype=np.float32)
    inputs = [x[0] if axis is None else x for x, axis in zip(inputs, axes, strict=True)]
    attend = functools.partial(layer, route)

    def looped(function):
        def of_all(*arrays):
            each = [
                [x if axis is None else x[i] for x, axis in zip(arrays, axes, strict=True)]
                for i in range(3)
            ]
            return jax.tree.map(lambda *x: jnp.stack(x), *(function(*x) for x in each))

        return of_all

    for mapped, expected in (
        (with_gradients(jax.vmap(attend, axes)), with_gradients(looped(attend))),
        (jax.vmap(with_gradients(attend), axes), looped(with_gradients(attend))),
    ):
        assert_close(jax.jit(mapped)(*inputs), jax.jit(expected)(*inputs))


@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_scanned_layers_under_a_checkpoint(route):
    inputs = *normal((1, 150, 2, 16)), *normal((2, 2, 41), dtype=np.float32)

    def scanned(x, tables):
        return jax.lax.scan(jax.checkpoint(lambda x, t: (layer(route, x, t), None)), x, tables)[0]

    def unrolled(x, tables):
        return layer(route, layer(route, x, tables[0]), tables[1])

    assert_close(*(jax.jit(with_gradients(f))(*inputs) for f in (scanned, unrolled)))


@on(BLOCKWISE, HOPPER_STAND_IN)
def test_vmap_over_pages_and_tables(route):
    query, pool = normal((3, 2, 2, 2, 16), (6, 16, 2, 16))
    (gates,) = normal((3, 2, 2, 48), dtype=np.float32)

    def attend(query, gate):
        functions = SCORES["forgetting"].arguments({"c": gate})
        table, lengths = np.arange(6).reshape(2, 3), np.int32([48, 20])
        return jax_fattn.paged_attention(
            query, pool, pool, table, lengths, **functions, implementation=route.implementation
        )

    assert_close(jax.vmap(attend)(query, gates), np.stack(list(map(attend, query, gates))))


@on(PLAIN)
def test_forward_mode_on_the_xla_route(route):
    x, table, direction = normal((1, 50, 2, 16), (2, 41), (2, 41), dtype=np.float32)

    def total(table):
        return jnp.square(layer(route, x, table)).sum()

    assert_close(
        jax.jvp(total, [table], [direction])[1], jnp.vdot(jax.grad(total)(table), direction)
    )


@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
@pytest.mark.parametrize("shape", ["2, 150, 2, 16", "b, 150, 2, 16", "2, t, 2, 16"])
@on(BLOCKWISE)
def test_an_export_keeps_the_functions(route, shape):
    inputs = *normal((2, 150, 2, 16)), *normal((2, 41), dtype=np.float32)
    step = jax.jit(jax.grad(lambda *x: layer(route, *x).astype(float).sum(), (0, 1)))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.bfloat16)
    export = jax.export.export(
        step, platforms=["cpu", "cuda"], disabled_checks=jax_fattn.export_checks()
    )
    assert_close(export(x, inputs[1]).call(*inputs), step(*inputs))


@on(HOPPER_STAND_IN)
def test_with_64_bit_types(route):
    with jax.enable_x64():
        Case("x64", **SHAPE, functions=mixed("grid", "neighbours"), reproducible=True).check(route)
