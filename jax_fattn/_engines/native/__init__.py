"""What our own two engines share: a config, the arguments of a call, and their limits."""
