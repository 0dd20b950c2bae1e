"""Sparse models, and the flat arrays in which solvers read them."""
