"""The training loop, devices, data loading and checkpoints."""
