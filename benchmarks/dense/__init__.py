"""Benchmarks of dense CRFs."""
