"""Other servers of one ONNX file. Each runs in an environment of its own, with no Tapwise."""
