"""Runs calls for the first time beside a kernel that ends only afterwards, as a collective's may.

The arguments are the route, and the stage that is to load the calls.
"""

import contextlib
import ctypes
import functools
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PATIENCE_SECONDS = 15
SPIN = b"""
.version 8.0
.target sm_80
.address_size 64
.entry spin(.param .u64 flags) {
  .reg .u64 %address;
  .reg .u32 %go;
  .reg .pred %waits;
  ld.param.u64 %address, [flags];
  st.volatile.u32 [%address + 4], 1;
again:
  ld.volatile.u32 %go, [%address];
  setp.eq.u32 %waits, %go, 0;
  @%waits bra again;
  ret;
}
"""


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def made_by(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


@contextlib.contextmanager
def busy_gpu():
    """Fails if its body waits for the device."""
    driver("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    kernel = made_by("cuModuleGetFunction", made_by("cuModuleLoadData", SPIN), b"spin")
    stream = made_by("cuStreamCreate", 1)  # It does not block the default stream.
    memory = made_by("cuMemHostAlloc", ctypes.c_size_t(8), 2)  # The device sees it too.
    flags = (ctypes.c_uint32 * 2).from_address(memory.value)
    flags[:] = 0, 0
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    driver("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None)
    while not flags[1]:
        pass
    giving_up = threading.Timer(PATIENCE_SECONDS, flags.__setitem__, (0, 1))
    giving_up.start()
    try:
        yield
        assert not flags[0], "the call waited for the device"
    finally:
        flags[0] = 1
        giving_up.cancel()
        driver("cuStreamSynchronize", stream)


def train(attend, query, key, value, dout):
    out, pullback = jax.vjp(attend, query, key, value)
    return out, pullback(dout)


def main(name, stage):
    if stage == "prepare":  # As on a host with several GPUs, where instantiating loads nothing.
        register = jax.ffi.register_ffi_target

        def without_instantiate(name, handler, **keywords):
            if isinstance(handler, dict):
                handler = {k: v for k, v in handler.items() if k != "instantiate"}
            register(name, handler, **keywords)

        jax.ffi.register_ffi_target = without_instantiate
    import jax_fattn
    from jax_fattn._ffi import hardware
    from tests.support import routes
    from tests.support.helpers import assert_close, normal

    if stage == "prepare":
        devices = hardware.cuda_devices()
        hardware.cuda_devices = lambda: devices * 2
    route = getattr(routes, name).on_this_gpu()
    jnp.zeros(2**30, jnp.uint32).block_until_ready().delete()  # Grows XLA's pool beforehand.

    def step(attend=route.attention, **options):
        return jax.jit(functools.partial(train, functools.partial(attend, **options)))

    def check(results, arrays, **options):
        route.assert_ran("forward", "backward")
        assert_close(results, step(jax_fattn.attention, implementation="xla", **options)(*arrays))

    # XLA loads its own kernels in a program's first run, so these programs have none. The larger
    # takes its workspace from the allocator.
    for shape in [(1, 256, 2, 64), (4, 2048, 32, 128)] * (stage == "instantiate"):
        arrays = jax.block_until_ready(jax.device_put(normal(*[shape] * 4)))
        compiled = step(is_causal=True).lower(*arrays).compile()
        with route.active():
            with busy_gpu():
                results = jax.block_until_ready(compiled(*arrays))
            check(results, arrays, is_causal=True)

    arrays = jax.device_put(normal(*[(1, 256, 2, 32)] * 4))
    options = {"mask": np.random.default_rng(0).random((256, 256)) < 0.5, "logits_soft_cap": 9.0}

    @jax.jit
    def branching(is_taken, *arrays):
        return lax.cond(is_taken, step(**options), lambda *x: (x[0], x[1:]), *arrays)

    no, yes = jax.device_put([False, True])
    jax.block_until_ready(branching(no, *arrays))
    with route.active():
        with busy_gpu():
            for _ in range(3):
                results = jax.block_until_ready(branching(yes, *arrays))
        check(results, arrays, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
