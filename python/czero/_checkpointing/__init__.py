"""Saving and resuming all that a PyTorch run has beside its tensors."""
