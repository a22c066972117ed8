"""Models on their ranks, ready to be called."""
