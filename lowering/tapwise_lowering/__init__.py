"""Graphs, their interpreter, and the JAX kernels that their nodes lower to. Never imports torch."""

import os

# Otherwise libtpu, where it is installed, asks the cloud's metadata address as it loads.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
