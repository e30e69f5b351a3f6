"""Compiles each strategy's training step for eight H100s, and prints its collectives and memory."""

import functools
import json
import re

import jax
import jax.numpy as jnp
from jax import P
from jax.experimental import topologies

import jax_fattn
from tests.programs.eight_gpus import H100
from tests.support.helpers import count_ops

TOKENS, HEADS, KV_HEADS, SIZE = 131072, 28, 4, 128
COLLECTIVES = ("all-gather", "reduce-scatter", "all-to-all", "collective-permute", "all-reduce")


def exposed_transfers(text):
    """Those of keys and values in a loop that no kernel of ours runs beside."""
    exposed, hidden = 0, 0
    for computation in text.split("\n\n"):
        if computation.lstrip().startswith("ENTRY"):
            continue
        for start in re.finditer(r"(%\S+) = [^\n]* collective-permute-start\(", computation):
            between = computation[start.end() : computation.index(f"-done({start[1]})")]
            is_hidden = 'custom_call_target="jax_fattn_' in between
            exposed, hidden = exposed + (not is_hidden), hidden + is_hidden
    return {"exposed": exposed, "hidden": hidden}


def train(attend, query, key, value, dout, ids):
    out, pullback = jax.vjp(lambda *x: attend(*x, ids), query, key, value)
    return out, pullback(dout)


def main():
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x8")
    mesh, tokens = jax.make_mesh((8,), ("tokens",), devices=topology.devices), P(None, "tokens")
    sharded = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, tokens))
    query, key = (sharded((1, TOKENS, n, SIZE), jnp.bfloat16) for n in (HEADS, KV_HEADS))
    found = {}
    for strategy in ("ring", "all_gather", "all_to_all", "attention"):
        for is_packed in (False, True):

            def attend(query, key, value, ids, strategy=strategy, is_packed=is_packed):
                options = {
                    "is_causal": True,
                    "implementation": "hopper",
                    "segment_ids": ids if is_packed else None,
                }
                if strategy == "attention":
                    return jax_fattn.attention(query, key, value, **options)
                return jax_fattn.context_parallel_attention(
                    query, key, value, axis_name="tokens", strategy=strategy, **options
                )

            if strategy != "attention":
                attend = jax.shard_map(attend, in_specs=tokens, out_specs=tokens)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                traced = jax.jit(functools.partial(train, attend)).trace(
                    query, key, key, query, sharded((1, TOKENS), jnp.int32)
                )
                compiled = traced.lower(lowering_platforms=("cuda",)).compile()
            text = compiled.as_text()
            found[f"{strategy}{', packed' * is_packed}"] = {
                "collectives": [name for name, n in count_ops(compiled, *COLLECTIVES).items() if n],
                "kernels": text.count('custom_call_target="jax_fattn_'),
                "MiB": compiled.memory_analysis().temp_size_in_bytes >> 20,
                **exposed_transfers(text),
            }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
