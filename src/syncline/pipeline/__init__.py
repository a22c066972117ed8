"""Pipeline schedules as task graphs, and their execution."""
