"""Runs reproducible steps while a kernel on another stream keeps all but a few multiprocessors."""

import contextlib
import ctypes
import faulthandler
import functools

import jax
import numpy as np

import jax_fattn
from tests.support.helpers import normal, with_gradients
from tests.support.routes import own_engine

# Each block sets a word of its own, and spins until the host clears it.
_OCCUPY = b"""
.version 8.0
.target sm_90
.address_size 64
.entry occupy(.param .u64 words) {
  .reg .u64 address; .reg .u32 word; .reg .pred stays;
  ld.param.u64 address, [words];
  mov.u32 word, %ctaid.x;
  mad.wide.u32 address, word, 4, address;
  st.volatile.u32 [address], 1;
again:
  nanosleep.u32 100000;
  ld.volatile.u32 word, [address];
  setp.ne.u32 stays, word, 0;
  @stays bra again;
}
"""
_MULTIPROCESSORS, _MOST_SHARED_BYTES, _NON_BLOCKING = 16, 8, 1  # The driver's numbers for these.
_SHARED_BYTES = 227 << 10  # Leaves no room for another block.
_driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(_driver, name)(*arguments) == 0, name


def make(name, *arguments, kind=ctypes.c_void_p):
    call(name, ctypes.byref(result := kind()), *arguments)
    return result


@contextlib.contextmanager
def all_multiprocessors_but(free):
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
    blocks = make("cuDeviceGetAttribute", _MULTIPROCESSORS, 0, kind=ctypes.c_int).value - free
    kernel = make("cuModuleGetFunction", make("cuModuleLoadData", _OCCUPY), b"occupy")
    call("cuFuncSetAttribute", kernel, _MOST_SHARED_BYTES, _SHARED_BYTES)
    memory, stream = (
        make("cuMemAllocHost_v2", ctypes.c_size_t(4 * blocks)),
        make("cuStreamCreate", _NON_BLOCKING),
    )
    words = (ctypes.c_int * blocks).from_address(memory.value)
    words[:] = [0] * blocks
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, blocks, 1, 1, 1, 1, 1, _SHARED_BYTES, stream, arguments, None)
    while not all(words):
        pass
    yield
    words[:] = [0] * blocks
    call("cuStreamSynchronize", stream)


def main():
    arrays = jax.device_put(normal(*[(2, 2000, 6, 64)] * 3))
    for hiding in ({"is_causal": True}, {"key_ranges": [(np.arange(2000) - 700, 2000)]}):
        options = {"reproducible": True, "implementation": own_engine(), **hiding}
        step = jax.jit(with_gradients(functools.partial(jax_fattn.attention, **options)))
        for _ in range(3):  # Loading a kernel, or recording a graph, may wait for the whole device.
            alone = jax.device_get(step(*arrays))
        for free in (1, 7):
            with all_multiprocessors_but(free):
                crowded = jax.block_until_ready(step(*arrays))
            print("same" if all(map(np.array_equal, alone, crowded)) else "different")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)  # A hang must not keep the GPU busy.
    main()
