"""The public solvers of sparse models, one module each."""
