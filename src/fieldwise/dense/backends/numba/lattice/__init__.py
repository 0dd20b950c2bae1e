"""Gaussian filtering in linear time on the permutohedral lattice (Adams, Baek and Davis 2010)."""
