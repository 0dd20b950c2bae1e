"""Refinement from files to files: inputs, data sets, directories and tiles."""
