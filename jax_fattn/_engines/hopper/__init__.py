"""The Hopper engine: our own kernels for sm90."""
