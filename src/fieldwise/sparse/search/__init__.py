"""Algorithms that find a feasible labeling or lower its energy."""
