"""One process of a program that spans several, with real collectives.

The arguments are the coordinator's port, the count of ranks, this one's, and the route.
"""

import functools
import itertools
import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import jax_fattn
from examples import decoder
from tests.support import eight_bits, routes
from tests.support.helpers import assert_close, count_ops, normal

DIRECTIONS = "forward", "backward", "tangent", "second"
GATHERS = ("all-gather", "all-to-all")
TOKENS = P(None, "x")


def inputs(ranks, tokens, size):
    """Documents end anywhere, and one spans several ranks."""
    query, key, value = normal(
        (ranks, tokens, 2 * ranks, size), *[(ranks, tokens, ranks, size)] * 2
    )
    ends = np.random.default_rng(0).integers(tokens // 2, tokens, (ranks, 5, 1))
    return query, key, value, (np.arange(tokens) >= ends).sum(1, np.int32)


def train(function, is_packed, query, key, value, ids):
    options = {"is_causal": True, "segment_ids": ids if is_packed else None}
    out, pullback = jax.vjp(lambda *x: function(*x, **options), query, key, value)
    return out, *pullback(query)


def hessian_product(function, is_packed, query, key, value, ids):
    """With a score_mod, which must get each token's place in the whole row."""

    def sloped(*arrays, **options):
        return function(*arrays, score_mod=lambda s, b, h, q, k: s + (k - q) % 3 / 2, **options)

    step = functools.partial(train, sloped, is_packed, ids=ids)
    return jax.jvp(step, (query, key, value), (query, value, key))


def placed(x, mesh, spec):
    sharding = jax.NamedSharding(mesh, P(*spec[: x.ndim]))
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def own_shards(spread, whole):
    """Pairs each array's share on this rank with the same part of the whole."""
    shards = [x.addressable_shards[0] for x in jax.tree.leaves(spread)]
    parts = [np.asarray(x)[s.index] for x, s in zip(jax.tree.leaves(whole), shards, strict=True)]
    return [np.asarray(shard.data) for shard in shards], parts


def programs(route, ranks):
    """A name, a mesh, the inputs' spec, whether they are packed, a call, and unwanted moves."""
    for kind in (AxisType.Auto, AxisType.Explicit):
        line = jax.make_mesh((ranks,), ("x",), (kind,))
        grid = jax.make_mesh((2, ranks // 2), ("x", "y"), (kind, kind))
        yield f"{kind.name} batch", line, P("x"), True, route.attention, GATHERS
        yield f"{kind.name} heads", line, P(None, None, "x"), False, route.attention, GATHERS
        yield f"{kind.name} both", grid, P("x", None, "y"), True, route.attention, GATHERS
        yield f"{kind.name} tokens", line, TOKENS, True, route.attention, ()
    yield "Explicit tokens, one document", line, TOKENS, False, route.attention, ()
    for strategy, is_packed in itertools.product(
        ("ring", "all_gather", "all_to_all"), (False, True)
    ):
        on_rank = functools.partial(
            jax_fattn.context_parallel_attention,
            axis_name="x",
            strategy=strategy,
            implementation=route.implementation,
        )
        unwanted = GATHERS if (strategy, is_packed) == ("ring", False) else ()
        name = strategy + ", packed" * is_packed
        yield name, line, TOKENS, is_packed, functools.partial(over_ranks, on_rank), unwanted


def over_ranks(on_rank, *arrays, segment_ids, **options):
    def attend(arrays, ids):
        return on_rank(*arrays, segment_ids=ids, **options)

    return jax.shard_map(attend, in_specs=TOKENS, out_specs=TOKENS)(arrays, segment_ids)


def check_attention(route, ranks, job, reference, directions, only=None):
    arrays = inputs(ranks, *((512 * ranks, 64) if route.needs_gpu else (32, 16)))
    plain = functools.partial(jax_fattn.attention, implementation=reference)

    @functools.cache
    def expected(is_packed):
        return jax.device_get(jax.jit(functools.partial(job, plain, is_packed))(*arrays))

    for name, mesh, spec, is_packed, function, unwanted in programs(route, ranks):
        if only and name not in only:
            continue
        with route.active():
            whole, spread = expected(is_packed), [placed(x, mesh, spec) for x in arrays]
        with route.active(), jax.set_mesh(mesh):
            step = jax.jit(functools.partial(job, function, is_packed))
            compiled = step.lower(*spread).compile()
            assert not any(count_ops(compiled, *unwanted).values()), name
            assert_close(*own_shards(compiled(*spread), whole))
            route.assert_ran(*directions)
        print(job.__name__, name, flush=True)


def check_eight_bits(route, ranks):
    arrays = inputs(ranks, 512 * ranks, 128)
    mesh = jax.make_mesh((ranks,), ("x",), (AxisType.Explicit,))

    def attend(function, is_packed, *arrays):
        return function(*arrays[:3], is_causal=True, segment_ids=arrays[3] if is_packed else None)

    for strategy, (mode, is_packed) in itertools.product(
        ("ring", "all_gather", "all_to_all"), [("int8", False), ("int8_fp8", True)]
    ):
        _, keywords, bound = eight_bits.MODES[mode]
        whole = attend(
            functools.partial(jax_fattn.attention, implementation="xla"), is_packed, *arrays
        )
        on_rank = functools.partial(
            jax_fattn.context_parallel_attention, axis_name="x", strategy=strategy, **keywords
        )
        step = functools.partial(attend, functools.partial(over_ranks, on_rank), is_packed)
        whole, spread = jax.device_get(whole), [placed(x, mesh, TOKENS) for x in arrays]
        with route.active(), jax.set_mesh(mesh), routes.tuned(first="eight bits"):
            (out,), (exact,) = own_shards(jax.jit(step)(*spread), whole)
            assert set(route.kernels()) == {"hopper_forward_8_bits"}
        error = eight_bits.error_of(out, np.float32(exact))
        assert error < bound, (strategy, mode, error)
        print(f"{strategy} in {mode} is off by {error:.2%}", flush=True)


def check_fsdp(route, ranks):
    """Each rank holds a share of every parameter and moment, and trains on rows of its own."""
    model, steps = decoder.Decoder(decoder.SMALL), 4
    batches = list(itertools.islice(decoder.packed_batches(decoder.SMALL, ranks), steps))
    start = jax.device_get(decoder.initial_state(decoder.SMALL))
    mesh = jax.make_mesh((ranks,), ("x",), (AxisType.Auto,))

    def shared_out(x):
        return placed(x, mesh, P(*[None] * (x.ndim - 1), "x") if x.ndim else P())

    def run(state, batches):
        losses = []
        for batch in batches:
            state, loss = decoder.train_step(model, state, batch)
            losses.append(float(loss))
        route.assert_ran("forward", "backward")
        return losses, state[1][0].mu  # The mean of the steps' gradients.

    with route.active():
        losses, gradients = run(start, batches)
    with route.active():
        state = jax.tree.map(shared_out, start)
        batches = jax.tree.map(lambda x: placed(x, mesh, P("x")), batches)
        compiled = decoder.train_step.lower(model, state, batches[0]).compile()
        assert count_ops(compiled, "all-gather")["all-gather"] > 0
        spread_losses, spread_gradients = run(state, batches)
    np.testing.assert_allclose(spread_losses, losses, rtol=2e-3)
    # As one vector: the gradient of a key's bias is zero but for rounding.
    actual, expected = (
        np.concatenate([x.ravel() for x in side])
        for side in own_shards(spread_gradients, gradients)
    )
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < 2**-6, error  # Two steps of bfloat16, in which the model computes.
    print(
        f"FSDP: losses {spread_losses} against {losses}, gradients off by {error:.2%}", flush=True
    )


def main(port, ranks, rank, route):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(ranks), int(rank), local_device_ids=[0], coordinator_bind_address=address
    )
    route = getattr(routes, route).on_this_gpu()
    check_attention(route, int(ranks), train, "xla", DIRECTIONS[:2])
    if route.is_own:
        only = "Auto both", "Explicit tokens", "ring, packed"
        check_attention(route, int(ranks), hessian_product, route.implementation, DIRECTIONS, only)
    if route.is_hopper and route.needs_gpu:
        check_eight_bits(route, int(ranks))
    with route.as_the_default():  # The example names no implementation.
        check_fsdp(route, int(ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
