"""The XLA engine: blockwise attention in plain JAX, for any device."""
