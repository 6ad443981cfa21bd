"""Scoring a model on labelled data, for the `evaluate` job and for a local bundle."""
