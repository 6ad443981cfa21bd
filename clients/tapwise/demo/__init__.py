"""The demonstration: one small model through export, compile, serve and train."""
