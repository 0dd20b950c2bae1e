"""The torch back end: plain tensor operations that run on any device.

No code loops over points, no iteration synchronizes with the host, and no sum uses atomics, so
results are reproducible. It is also the reference and the fallback for the Triton back end.
"""
