"""Whole models beside ONNX Runtime and PyTorch."""
