"""The general path: any causal model, run by its own `forward` and cache."""
