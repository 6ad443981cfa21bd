"""Serves bundles over HTTP. Never imports torch."""
