"""PyTorch models as a source. This is the only part of export that imports torch."""
