"""Exact inference: variable elimination, branch and bound, and the LP relaxation."""
