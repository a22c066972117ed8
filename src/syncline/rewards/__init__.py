"""Reward functions, run under a deadline."""
