"""Imported once by the process that jobs are forked from, so that no job repeats this work.

Nothing here may open a device or start a thread, since neither survives a fork.
"""

import tapwise_export.format.onnx.bundled
import tapwise_export.reference.onnx_session  # noqa: F401
from tapwise_export.compiler import keys

keys.toolchain("cpu")
