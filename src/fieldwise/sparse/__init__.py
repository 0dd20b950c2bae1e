"""Models whose variables each have a few neighbors, and their solvers."""
