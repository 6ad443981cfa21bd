"""The models that a server holds, and their executables."""
