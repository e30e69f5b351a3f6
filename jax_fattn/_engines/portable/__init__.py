"""The portable engine: our own `mma.sync` kernels, for every GPU from sm80 on."""
