"""Readers and writers of images, volumes and score arrays, one module per format."""
