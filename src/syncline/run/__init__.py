"""What lasts beyond a process: a run's folder, logs, saves, signals and resume."""
