"""Compiles a transformer layer's training step for eight H100s, and prints what is in it."""

import functools
import json
import math
import re

import jax
import jax.numpy as jnp
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType, SingleDeviceSharding

import jax_fattn
from tests.support.helpers import count_ops

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 fpus_per_core: 128
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
ROWS, TOKENS, WIDTH, HEADS, KV_HEADS, SIZE = 8, 2048, 384, 16, 4, 128


def large_copies(text, elements):
    """16-bit copies and transpositions that are at least as large as the smallest input."""
    found = re.findall(r"= (bf16\[([\d,]+)\]\S* (?:copy|transpose))\(", text)
    return [op for op, dims in found if math.prod(map(int, dims.split(","))) >= elements]


def loss(options, is_explicit, weights, x, ids):
    query, key, value = ((x @ w).reshape(ROWS, TOKENS, -1, SIZE) for w in weights[:3])
    out = jax_fattn.attention(query, key, value, **options(ids)).reshape(ROWS, TOKENS, -1)
    y = jnp.matmul(out, weights[3], out_sharding=P("batch") if is_explicit else None)
    return jnp.square(x + y).sum(dtype=jnp.float32)


def main():
    jax.devices()  # Loads the plugin.
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x8"
    ).devices
    variants = {
        "causal": lambda ids: {"is_causal": True},
        "packed": lambda ids: {"is_causal": True, "segment_ids": ids},
        "hopper": lambda ids: {"is_causal": True, "segment_ids": ids, "implementation": "hopper"},
        "masked": lambda ids: {
            "mask": ids[:, None, :, None] >= ids[:, None, None, :],
            "key_ranges": [(0, ids)],
            "block_mask": jnp.ones((HEADS, 16, 16), bool),
            "implementation": "hopper",
        },
    }
    shapes = [
        [((WIDTH, heads * SIZE), P(None, "heads")) for heads in (HEADS, KV_HEADS, KV_HEADS)],
        ((HEADS * SIZE, WIDTH), P("heads")),
        ((ROWS, TOKENS, WIDTH), P("batch")),
    ]
    found = {}
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4, 2), ("batch", "heads"), (axis_type,) * 2, devices=devices)
        *weights, x = (
            jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
            for shape, spec in (*shapes[0], *shapes[1:])
        )
        ids = jax.ShapeDtypeStruct((ROWS, TOKENS), jnp.int32, sharding=x.sharding)
        for name, options in variants.items():
            step = jax.grad(
                functools.partial(loss, options, axis_type == AxisType.Explicit), (0, 1)
            )
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                compiled = (
                    jax.jit(step)
                    .trace(weights, x, ids)
                    .lower(lowering_platforms=("cuda",))
                    .compile()
                )
            found[f"{axis_type.name} {name}"] = count_ops(compiled, "all-gather", "all-to-all") | {
                "calls": compiled.as_text().count('custom_call_target="jax_fattn_'),
                "copies": large_copies(compiled.as_text(), ROWS * TOKENS * KV_HEADS * SIZE // 8),
            }
    # Only an unsharded call is recordable, and has a handler that XLA's compiler calls.
    x = jax.ShapeDtypeStruct(
        (2, 256, 2, 64), jnp.bfloat16, sharding=SingleDeviceSharding(devices[0])
    )
    step = jax.grad(lambda x: jax_fattn.attention(x, x, x, implementation="hopper").sum())
    compiled = jax.jit(step).trace(x).lower(lowering_platforms=("cuda",)).compile()
    assert compiled.as_text().count('custom_call_target="jax_fattn_recordable') == 2
    print(json.dumps(found))


if __name__ == "__main__":
    main()
