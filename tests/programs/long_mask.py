"""Compiles a step under a long mask, routed as for an A100, and prints the bytes that it takes."""

from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jax_fattn
from jax_fattn._ffi import hardware
from tests.programs.eight_gpus import H100
from tests.support.helpers import abstract


def loss(x):
    i = jnp.arange(x.shape[1])
    return jax_fattn.attention(x, x, x, mask=(i[None] <= i[:, None]) | (i[None] < 9)).sum()


if __name__ == "__main__":
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    x = abstract(1, 262144, 2, sharding=jax.sharding.SingleDeviceSharding(topology.devices[0]))
    with mock.patch.object(hardware, "local_gpu", lambda _: hardware.named_gpu("A100")):
        lowered = jax.jit(jax.grad(loss)).trace(x["query"]).lower(lowering_platforms=("cuda",))
    print(lowered.compile().memory_analysis().temp_size_in_bytes)
