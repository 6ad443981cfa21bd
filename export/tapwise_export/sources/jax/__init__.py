"""A JAX function as a source: plain, Flax or Equinox."""
