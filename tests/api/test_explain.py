"""`explain` and `explain_calls` say what lowering does."""

import dataclasses
import functools
import inspect
import math
import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_fattn
import jax_fattn.flax
from jax_fattn import attention, explain, explain_calls
from jax_fattn._engines.hopper import forward as hopper
from jax_fattn._engines.plan import Finding, Refusal
from jax_fattn._ffi.hardware import named_gpu
from tests.support import stand_in
from tests.support.helpers import abstract, mesh_of, normal
from tests.support.problems import drawn

LARGE = abstract(rows=16, tokens=1024, heads=8, size=128)
X = LARGE["query"]


def engines(*explanations):
    return [(found.forward_engine, found.backward_engine) for found in explanations]


def engines_in(text):
    """Those of a lowered program's fused calls, by direction."""
    targets = " ".join(re.findall(r"custom_call @jax_fattn_(\w+)", text))
    for kernel in re.findall(r"custom_call @jax_fattn_\w*portable.*?define PASS (\w+)", text):
        targets += " portable_forward" if kernel.endswith("forward") else " portable_backward"
    names = [
        {f"{x}_v": "cudnn", f"hopper_{x}": "hopper", f"portable_{x}": "portable"}
        for x in ("forward", "backward")
    ]
    return [{engine for target, engine in x.items() if target in targets} for x in names]


def test_without_a_gpu():
    found = explain(*abstract().values(), is_causal=True)
    assert (found.forward_engine, found.reasons) == ("xla", ("cuDNN needs a CUDA device.",))
    assert engines(found, explain(**abstract(), implementation="cudnn")) == [
        ("xla", "xla"),
        (None, None),
    ]
    with pytest.raises(jax_fattn.UnsupportedError, match="needs a CUDA device"):
        attention(*normal(*[(4, 1, 8)] * 3), implementation="cudnn")
    with pytest.raises(ValueError, match="mask has shape"):
        explain(**abstract(), mask=jax.ShapeDtypeStruct((3,), bool))


@pytest.mark.parametrize(
    ("changes", "printed"),
    [
        ({}, "forward: hopper, backward: hopper, on H100 (sm90) with cuDNN 9."),
        ({"device": "sm120"}, "forward: portable, backward: portable, on a GPU (sm120)"),
        ({"device": "a100"} | abstract(size=320), "backward: portable, on A100"),
        ({"device": "B200"} | abstract(size=512), "XLA's products should be faster than ours"),
        (abstract(size=640), "it takes head sizes up to 576 and 512, and these are 640"),
        (abstract(size=192) | {"value": None, "value_head_size": 128}, "the values are copied"),
        (abstract(size=512) | {"implementation": "cudnn"}, "forward: cudnn, backward: an error"),
        (abstract(dtype=jnp.float8_e4m3fn), "forward: hopper, backward: none"),
        ({"implementation": "xla"}, "forward: xla, backward: xla"),
        (abstract(rows=0), "reason: The call is empty"),
    ],
)
def test_printing(changes, printed):
    assert printed in str(explain(**LARGE | {"device": "H100"} | changes))


def test_nothing_runs_even_where_constants_are_evaluated():
    with jax.ensure_compile_time_eval():
        assert engines(explain(*normal(*[(4, 1, 8)] * 3), device="A100")) == [
            ("portable", "portable")
        ]


@pytest.mark.parametrize("device", ["H1000", "sm", "", 90, jax.devices])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match=r"device must be one of 'A100'.*'sm120'"):
        explain(**LARGE, device=device)


@pytest.fixture
def choice_by_rows():
    """Makes the forward's engine show how many rows a request has on each device."""
    plan = hopper.plan

    def needs_all_rows(request):
        has_all = math.prod(request.operands.batch) >= X.shape[0] * request.site.devices
        if has_all:
            return plan(request)
        return Refusal((Finding("rows", "it wants all the rows. Pass them."),))

    with mock.patch.object(hopper, "plan", needs_all_rows):
        yield


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_call_is_judged_by_its_shards(axis_type, choice_by_rows):
    sharding = jax.NamedSharding(mesh_of(axis_type), P("x"))
    sharded = abstract(rows=16, tokens=1024, heads=8, size=128, sharding=sharding)["query"]

    found = [explain(x, x, x, device="H100") for x in (X, sharded)]

    @jax.shard_map(mesh=sharding.mesh, in_specs=P("x"), out_specs=P("x"))
    def on_each_shard(x):
        found.append(explain(x, x, x, device="H100"))
        return x

    jax.eval_shape(on_each_shard, sharded)
    assert [x.forward_engine for x in found] == ["hopper", "portable", "portable"]


_I = np.arange(1024)
_CAUSAL, _BLOCKS = np.tri(1024, dtype=bool), _I[:, None] // 300 == _I // 300


@pytest.mark.parametrize(
    ("mask", "options", "is_band", "has_branches"),
    [
        (_CAUSAL | (_I < 100), {}, False, False),
        (_I[:, None] // 128 >= _I // 128, {}, False, False),
        (_BLOCKS, {"local_window_size": (50, 0)}, False, False),
        (_CAUSAL | (_I < 100), {"is_causal": True}, True, False),
        (_CAUSAL, {}, True, False),
        (_BLOCKS, {}, False, True),
        (_BLOCKS & _CAUSAL, {}, False, True),
    ],
)
def test_a_constant_mask_is_read(mask, options, is_band, has_branches):
    def lowered(implementation):
        attend = functools.partial(attention, mask=mask, implementation=implementation, **options)
        with stand_in.active():
            return jax.jit(jax.grad(lambda x: attend(x, x, x).sum())).lower(X).as_text()

    found, ours = explain(**LARGE, mask=mask, **options, device="H100"), lowered(None)
    assert found.forward_engine == found.backward_engine == "hopper"
    assert engines_in(ours) == [{"hopper"}] * 2 and "stablehlo.case" not in ours
    assert ("cell_shift" not in ours) == is_band
    assert ("stablehlo.case" in lowered("cudnn")) == has_branches


def test_a_rewrite_names_the_engine_of_a_problem_with_too_little_structure():
    found = explain(**LARGE, segment_ids=_I // 300, device="B200")
    assert found.backward_engine == "cudnn"
    assert any("backward is portable" in text for text in found.rewrites)


def test_a_bias_that_is_not_trained():
    bias = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    options = {"reproducible": True, "implementation": "cudnn"}

    def loss(query, bias):
        return attention(query, query, query, bias, **options).sum()

    for argnums, engine in (((0,), "cudnn"), ((0, 1), None)):
        (found,) = explain_calls(jax.grad(loss, argnums), abstract()["query"], bias, device="B200")
        assert found.backward_engine == engine
        call = abstract() | {"bias": bias, "bias_gradient": 1 in argnums}
        assert found == explain(**call, **options, device="B200")


# Under `choice_by_rows`, the forward is Hopper's only where a device has all the rows of X.
def layer(x, implementation=None):
    return x + attention(x, x, x, implementation=implementation)


LINE = inspect.getsourcelines(layer)[1] + 1


def in_shard_map(function, spec):
    return jax.shard_map(function, mesh=mesh_of(), in_specs=spec, out_specs=spec)


def constrained(x):
    return layer(jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(), P("x"))))


JITTED = jax.jit(layer)
WHOLE, PART, FROZEN = ("hopper", "hopper"), ("portable", "hopper"), ("hopper", None)
TRANSFORMED = {
    "plain": (layer, [WHOLE]),
    "twice": (lambda x: layer(layer(x)[:1]), [WHOLE, PART]),
    "one jit twice": (lambda x: JITTED(JITTED(x)), [WHOLE] * 2),
    "one jit, frozen once": (
        lambda x: JITTED(jax.lax.stop_gradient(x)) * JITTED(x),
        [FROZEN, WHOLE],
    ),
    "one jit, mapped once": (lambda x: JITTED(x[0]) + jax.vmap(JITTED)(x)[0], [PART, WHOLE]),
    "cond": (
        lambda x: jax.lax.cond(x.any(), lambda: layer(x).sum(), lambda: layer(x[:1]).sum()),
        [WHOLE, PART],
    ),
    "vmap": (jax.vmap(layer), [WHOLE]),
    "scan": (lambda x: jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0], [WHOLE]),
    "checkpoint": (lambda x: jax.checkpoint(layer)(jax.checkpoint(layer)(x)), [WHOLE] * 2),
    "frozen": (lambda x: x * layer(jax.lax.stop_gradient(x)), [FROZEN]),
    "shard_map": (lambda x: in_shard_map(layer, P("x"))(x), [PART]),
    "constraint": (constrained, [PART]),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_calls_under_transformations(name, choice_by_rows):
    function, expected = TRANSFORMED[name]
    train = jax.jit(jax.value_and_grad(lambda x: function(x).sum()))
    with stand_in.active():
        lowered = engines_in(train.lower(X).as_text())  # So JAX has traced it before.
        found = explain_calls(train, X, device="H100")
    assert engines(*found) == expected
    assert lowered == [set(direction) - {None, "xla"} for direction in zip(*expected, strict=True)]
    assert {(x.file, x.line) for x in found} == {(__file__, LINE)}
    assert str(found[0]).startswith(f"{__file__}:{LINE}: forward: {expected[0][0]}")


def test_calls_from_every_entry_point_in_order():
    module = jax_fattn.flax.linen.MultiHeadDotProductAttention(2)
    ring = functools.partial(jax_fattn.context_parallel_attention, axis_name="x", is_causal=True)
    tokens = P(None, "x")

    def loss(x, *, strategy):
        pool, flat = jax.lax.stop_gradient(x), x[0]
        outs = [
            layer(x, "xla"),
            jax_fattn.ragged_attention(flat, flat, flat, [0, 9], implementation="hopper"),
            jax_fattn.paged_attention(pool[:1], pool, pool, [[0]], [4]),
            in_shard_map(lambda x: ring(x, x, x, strategy=strategy), tokens)(x),
            module.init_with_output(jax.random.key(0), flat[:4].astype(jnp.float32))[0],
        ]
        return sum(out.sum() for out in outs)

    for strategy in ("ring", "all_to_all"):
        with jax.numpy_rank_promotion("allow"):
            step = functools.partial(jax.grad(loss), strategy=strategy)
            found = explain_calls(step, X, device="H100")
        assert engines(*found) == [
            ("xla", "xla"),
            ("hopper", "hopper"),
            ("hopper", None),
            ("hopper", "hopper"),
            ("portable", "portable"),
        ]
        assert {x.file for x in found} == {__file__}


def test_arguments_that_are_no_arrays_stay_static():
    assert engines(*explain_calls(layer, x=X, implementation="xla")) == [("xla", None)]
    assert explain_calls(jnp.sin, np.ones(3)) == []
    with pytest.raises(TypeError, match="function must be callable"):
        explain_calls(X, X, X)


def enlarged(case, rng):
    """Large enough, at times, for our own backward to be the default."""
    if case.ragged or rng.random() < 0.3:
        return case
    rows = dict.fromkeys(("q_lengths", "kv_lengths", "bias", "mask", "ids", "alibi"))
    rows |= dict.fromkeys(("kv_ids", "key_ranges", "blocks", "max_segments"))
    tokens = int(rng.choice([128, 1024]))
    changes = {"batch": (32,), "lengths": (tokens, tokens), "sizes": (64, 64), "heads": (8, 4)}
    rows |= [
        {},
        {"kv_lengths": [9] * 32},
        {"ids": np.zeros((32, tokens))},
        {"mask": (tokens,) * 2},
        {"bias": (8, tokens, tokens)},
    ][rng.integers(5)]
    return dataclasses.replace(case, **changes | rows)


@pytest.mark.parametrize("seed", range(32))
def test_explanations_agree_with_lowered_programs(seed):
    rng = np.random.default_rng([seed, 1])
    case = enlarged(drawn(seed), rng)
    case = dataclasses.replace(case, dtype=jnp.float32) if seed % 16 == 5 else case
    device = ["H100", "H100", "B200", "A100"][seed % 4]
    implementation = rng.choice([None, None, None, "cudnn", "hopper", "portable"])
    is_sharded = case.batch == (32,) and rng.random() < 0.4
    sharding = jax.NamedSharding(mesh_of(), P("x")) if is_sharded else None
    arrays, data, _ = dataclasses.replace(case, sizes=(1, 1)).inputs()
    for name, size in (("query", 0), ("key", 0), ("value", 1)):
        shape = (*arrays[name].shape[:-1], case.sizes[size])
        arrays[name] = jax.ShapeDtypeStruct(shape, case.dtype, sharding=sharding)
    trained = [name for name in arrays if name != "bias" or rng.random() < 0.5]

    def train(arrays, data):
        def attend(x):
            return case.attend(arrays | x, data, implementation)[: 1 + case.residual]

        results, pullback = jax.vjp(attend, {name: arrays[name] for name in trained})
        return results, pullback(results)

    data = jax.tree.map(jnp.asarray, data)  # jit would trace a Python number too.
    (found,) = explain_calls(train, arrays, data, device=device)
    with stand_in.active(named_gpu(device)), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if None in (found.forward_engine, found.backward_engine):
            with pytest.raises(jax_fattn.UnsupportedError) as raised:
                jax.jit(train).lower(arrays, data)
            assert any(reason[1:] in str(raised.value) for reason in found.reasons)
            return
        text = jax.jit(train).lower(arrays, data).as_text()
    said = []
    for direction, engine in zip(("forward", "backward"), *engines(found), strict=True):
        others = re.findall(rf"the {direction} is (.*)", "\n".join(found.rewrites))
        said.append({engine, *" or ".join(others).split(" or ")} - {""})
    assert [x - {"xla"} for x in said] == engines_in(text)
    finds_max = any("XLA computes the logits again" in x for x in found.rewrites)
    assert ("xla" in said[0] | said[1] or finds_max) == ("dot_general" in text)
    assert bool(found.reasons) == any(x.category is jax_fattn.FallbackWarning for x in warned)


@pytest.mark.parametrize("is_ring", [False, True])
def test_derivatives_are_given_their_engines_or_their_error(is_ring):
    def attend(x, implementation=None):
        if not is_ring:
            return attention(x, x, x, implementation=implementation)
        ring = functools.partial(
            jax_fattn.context_parallel_attention, axis_name="x", implementation=implementation
        )
        tokens = P(None, "x")
        return jax.shard_map(ring, mesh=mesh_of(), in_specs=tokens, out_specs=tokens)(x, x, x)

    def loss(x):
        return jnp.square(attend(x)).sum()

    def five_calls(x):
        _, linear = jax.linearize(attend, x)
        jax.jvp(functools.partial(attend, implementation="xla"), [x], [x])
        trained, second = jax.grad(loss)(x), jax.jvp(jax.grad(loss), [x], [x])
        return linear(x), trained, second, jax.jacfwd(lambda h: attend(h * x))(x[0, 0, 0, 0])

    tangent, plain, trained, second, mapped = explain_calls(five_calls, X, device="H100")
    found = [
        (x.backward_engine, x.tangent_engine, x.second_engine)
        for x in (tangent, trained, second, mapped)
    ]
    assert found == [
        (None, "hopper", None),
        ("hopper", None, None),
        ("hopper",) * 3,
        (None, "hopper", None),
    ]
    assert plain.forward_engine == "xla" and not second.reasons
    assert "tangent: hopper, second: hopper" in str(second)

    def twice(x, **options):
        return jax.jvp(lambda x: jax.jvp(functools.partial(attend, **options), [x], [x]), [x], [x])

    (found,) = explain_calls(twice, X, device="A100")
    assert (found.tangent_engine, found.second_engine) == ("portable", "xla")
    assert "jvp of a jvp" in found.reasons[0]
    assert "second: an error" in str(
        *explain_calls(twice, X, device="H100", implementation="hopper")
    )

    def refused(x):
        return jax.jvp(functools.partial(attend, implementation="cudnn"), [x], [x])

    (found,) = explain_calls(refused, X, device="H100")
    assert "forward: an error" in str(found)
    with pytest.raises(TypeError, match="leave implementation out") as raised:
        jax.jit(refused).lower(X)
    assert found.reasons == (str(raised.value),)
