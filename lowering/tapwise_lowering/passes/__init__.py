"""What is done to a traced model, gradients included, before XLA gets it. Portable files get none of it."""
