"""Groups of workers, and the processes they live in."""
