"""Starts, watches, times out and ends a child process, with all that it started."""
