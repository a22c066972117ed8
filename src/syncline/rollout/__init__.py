"""Samples tokens."""
