"""The demonstration: one small model through export, compile and serve."""
