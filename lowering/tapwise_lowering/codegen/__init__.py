"""The CPU's float32 kernels, written as LLVM IR for their exact shapes and called through XLA's FFI."""
