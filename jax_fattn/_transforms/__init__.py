"""A problem under JAX's transformations: gradients, batching and sharding."""
