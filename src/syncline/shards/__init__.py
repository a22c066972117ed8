"""Pieces of tensors, and the one planner for every move of them."""
