"""An ONNX file as a source. Nothing here imports torch, or runs code from the file."""
