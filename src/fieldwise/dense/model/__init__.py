"""The definition of a dense CRF and of its inputs, independent of any back end."""
