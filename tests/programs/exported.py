"""A program that uses every FFI target, and what other processes do with it.

Arguments: `store`, `run` or `cache`; a platform; a path. Files in tests/stored are never rewritten:
a release that changes a target adds its own, with `store` under the oldest supported JAX.
`v1-fp8` is an FP8 forward with a symbolic count of queries, which only 0.1.0 could export.
"""

import contextlib
import functools
import pathlib
import sys

import jax
import numpy as np
from jax import export

import jax_fattn
from tests.support import stand_in
from tests.support.helpers import ROOT, assert_close, normal, with_gradients

ARGUMENTS = [
    *normal((2, 32, 4, 64), (2, 32, 2, 64), (1, 4, 32, 32)),
    np.int32([[0] * 20 + [1] * 12, [5] * 30 + [-1] * 2]),
    np.int32([32, 17]),
]


def program(implementation, query, key, bias, ids, lengths):
    attend = functools.partial(jax_fattn.attention, implementation=implementation)
    packed = functools.partial(attend, segment_ids=ids, is_causal=True)
    padded = functools.partial(attend, key_value_seq_lengths=lengths, local_window_size=(20, 3))
    pages = query[:, :1], key, key, np.int32([[1], [0]]), lengths
    return (
        with_gradients(packed)(query, key, key),
        with_gradients(padded)(query, key, key, bias),
        jax_fattn.paged_attention(*pages, logits_soft_cap=5.0, implementation=implementation),
    )


def large_program(implementation, query, ids):
    """With enough tiles that its backwards prefer the Hopper engine: a dense and a ragged one."""
    attend = functools.partial(jax_fattn.attention, implementation=implementation, is_causal=True)
    packed = functools.partial(attend, segment_ids=ids)
    return [jax.vjp(f, query, query[::-1], query)[1](query) for f in (attend, packed)]


LARGE = large_program, [*normal((32, 128, 8, 64)), np.int32([[0] * 100 + [1] * 28] * 32)]


def serialized(platform, function=program, arguments=ARGUMENTS):
    options = {"platforms": [platform], "disabled_checks": jax_fattn.export_checks()}
    return export.export(jax.jit(functools.partial(function, None)), **options)(
        *arguments
    ).serialize()


def stored(name):
    return export.deserialize(bytearray((ROOT / f"tests/stored/{name}.exported").read_bytes()))


def main(command, platform, path):
    if command == "store":
        jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of it.
        return pathlib.Path(path).write_bytes(serialized(platform))
    with jax.default_device(jax.devices(platform)[0]):
        if command == "run":
            results = export.deserialize(bytearray(pathlib.Path(path).read_bytes())).call(
                *ARGUMENTS
            )
        else:
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            jax.config.update("jax_compilation_cache_dir", path)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            results = jax.jit(program, static_argnums=0)("cudnn", *ARGUMENTS)
            print("hit" if "/jax/compilation_cache/cache_hits" in events else "miss")
        assert_close(results, jax.jit(program, static_argnums=0)("xla", *ARGUMENTS))
    assert stand_in.plans() if platform == "cpu" else jax_fattn.plan_cache_info().hits


if __name__ == "__main__":
    with stand_in.active() if sys.argv[2] == "cpu" else contextlib.nullcontext():
        main(*sys.argv[1:])
