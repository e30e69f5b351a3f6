"""The way to the native code: the custom call, its targets, and the hardware."""

from jax_fattn import _native as native

__all__ = ["native"]
