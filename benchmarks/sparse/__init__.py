"""Benchmarks of sparse models."""
