"""Serves bundles over HTTP, and compiles and trains them on a pool of workers. Never imports torch."""
