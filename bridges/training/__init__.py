"""Optimizers and checkpoints."""
