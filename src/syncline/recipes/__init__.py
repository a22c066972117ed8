"""The loops, and the assembly of a run from its config."""
