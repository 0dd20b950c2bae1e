"""Bounds from a convex combination of trees that cover the edges of a model."""
