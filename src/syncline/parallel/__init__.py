"""The mesh of ranks, and collectives over it."""
