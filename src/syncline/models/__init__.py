"""This rank's part of a model."""
