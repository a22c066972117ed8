"""Which models a run has, on which ranks, in how much memory. Pure: it is told the hardware, and starts nothing."""
