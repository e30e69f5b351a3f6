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
arrays = normal(*[(2, 32, 2, 16)] * 3)
plain = functools.partial(jax_fattn.attention, is_causal=True)
ring = functools.partial(jax_fattn.context_parallel_attention, axis_name="x", is_causal=True)
expected = jax.tree.map(np.asarray, with_gradients(plain)(*arrays))

with stand_in.active(), jax.set_mesh(mesh):
    tokens = P(None, "x")
    for spec, attend in (
        (P("x"), plain),
        (tokens, jax.shard_map(ring, in_specs=tokens, out_specs=tokens)),
    ):
        sharding = jax.NamedSharding(mesh, spec)
        placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
        compiled = jax.jit(with_gradients(attend), out_shardings=sharding).lower(*placed).compile()
        assert not any(count_ops(compiled, "all-gather", "all-to-all").values())
        for result, whole in zip(compiled(*placed), expected, strict=True):
            (shard,) = result.addressable_shards
            assert_close(shard.data, whole[shard.index])
    assert {call.split()[0] for call in stand_in.hopper_calls()} == {"forward", "backward"}
