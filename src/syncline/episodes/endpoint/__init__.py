"""The OpenAI-compatible endpoint: from a request's text to sampled tokens, and back."""
