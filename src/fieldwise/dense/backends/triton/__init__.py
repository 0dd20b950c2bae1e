"""The Triton back end: the torch back end with fused kernels for the lattice and the iteration.

Sums over vertices use integer atomics, which are associative, so results repeat bit for bit. The
numbering of the vertices depends on scheduling: no result may be summed in row order.
"""
