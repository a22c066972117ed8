"""Post-training for language models."""
