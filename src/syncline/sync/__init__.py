"""Moves weights from the trainer to the sampler, and proves that they arrived."""
