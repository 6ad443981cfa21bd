"""A job's `head`: the model with other classes, from its graph alone and with no PyTorch.

layers       finds the last layers, whose weights are made afresh
resizing     carries the new count of classes from those layers to the outputs
onnx_file    does the same to the bundle's ONNX file
derivation   puts these together, for a bundle or for its outline
"""

from tapwise_server.training.head.derivation import outline, replace

__all__ = ["outline", "replace"]
