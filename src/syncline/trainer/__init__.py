"""Updates weights."""
