"""One of two processes with one device each. Arguments: the port, and this process's rank."""

import functools
import sys

import jax
import numpy as np
from jax import P

import jax_fattn
from tests import stand_in
from tests.helpers import assert_close, count_ops, normal, with_gradients

port, rank = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
arrays = [*normal((2, 32, 3, 16), *[(2, 32, 1, 16)] * 2), np.tile(np.arange(32) // 11, (2, 1))]
tokens = P(None, "x")


def train(attend, *arrays):
    return with_gradients(lambda *x: attend(*x, arrays[3]))(*arrays[:3])


def attend(function, is_packed, query, key, value, ids):
    return function(query, key, value, is_causal=True, segment_ids=ids if is_packed else None)


def check(step, spec, expected, unwanted):
    sharding = jax.NamedSharding(mesh, spec)
    placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
    with stand_in.active(), jax.set_mesh(mesh):
        compiled = (
            jax.jit(functools.partial(train, step), out_shardings=sharding).lower(*placed).compile()
        )
        assert not any(count_ops(compiled, *unwanted).values())
        for result, whole in zip(compiled(*placed), expected, strict=True):
            (shard,) = result.addressable_shards
            assert_close(shard.data, whole[shard.index])
        assert {call.split()[0] for call in stand_in.hopper_calls()} == {"forward", "backward"}


for is_packed in (False, True):
    plain = functools.partial(attend, jax_fattn.attention, is_packed)
    expected = jax.tree.map(np.asarray, train(plain, *arrays))
    check(plain, P("x"), expected, ("all-gather", "all-to-all"))
    for strategy in ("ring", "all_gather", "all_to_all"):
        function = functools.partial(
            jax_fattn.context_parallel_attention, axis_name="x", strategy=strategy
        )
        on_rank = functools.partial(attend, function, is_packed)
        unwanted = ("all-gather", "all-to-all") if strategy == "ring" and not is_packed else ()
        check(jax.shard_map(on_rank, in_specs=tokens, out_specs=tokens), tokens, expected, unwanted)
