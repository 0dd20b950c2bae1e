"""Numbering the vertices of a lattice through a hash table with linear probing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fieldwise.dense.backends.triton.layout import OPTIONS, TILE, count_blocks

# A key that finds no free slot within this many has met a full table.
_MAX_PROBES = tl.constexpr(256)
_GROWTH_FACTOR = 4
_MAX_SLOTS = 2**30
_LINK_BLOCK = tl.constexpr(128)
SLOTS_PER_POINT = 2.0
"""The initial capacity. A photo has about one vertex for each pixel under the narrowest kernels."""


class Vertices(NamedTuple):
    """Row 0 stands for a missing vertex. The numbering of the others varies between runs."""

    entry_slots: Tensor
    """The slot of each entry that has a key, and -1 for the others."""
    slot_rows: Tensor
    row_keys: Tensor
    neighbors: Tensor
    """Shape (axes, rows, 2): the row one step back, and the row one step forward."""


def index_vertices(entry_keys: Tensor, key_steps: Tensor) -> Vertices:
    """Give a row to each distinct nonzero key in ``entry_keys``, of shape (corners, lanes).

    This synchronizes with the host once, to read the number of vertices, and once more each time
    that the table is full and must grow.
    """
    n_corners, n_lanes = entry_keys.shape
    n_slots = min(1 << int(SLOTS_PER_POINT * n_lanes).bit_length(), _MAX_SLOTS)
    entry_slots = torch.empty_like(entry_keys, dtype=torch.int32)
    while True:
        slot_keys, row_keys = entry_keys.new_zeros(n_slots), entry_keys.new_empty(n_slots + 1)
        # After the slots come the number of vertices and a flag that the table is full.
        slot_rows = entry_slots.new_zeros(n_slots + 2)
        _insert_kernel[(entry_keys.numel() // TILE.value,)](
            slot_keys, slot_rows, n_slots, entry_keys, entry_slots, row_keys, num_warps=8, **OPTIONS
        )
        n_vertices, is_full = slot_rows[n_slots:].tolist()
        if not is_full:
            break
        if n_slots == _MAX_SLOTS:
            raise torch.OutOfMemoryError(f"the lattice has more than {n_vertices:,} vertices")
        n_slots = min(n_slots * _GROWTH_FACTOR, _MAX_SLOTS)
    n_rows = n_vertices + 1
    neighbors = entry_slots.new_zeros(n_corners, n_rows, 2)
    _link_kernel[(count_blocks(n_rows, _LINK_BLOCK.value), n_corners)](
        slot_keys, slot_rows, n_slots, row_keys, key_steps, neighbors, n_rows, **OPTIONS
    )
    return Vertices(entry_slots, slot_rows, row_keys[:n_rows], neighbors)


@triton.jit
def _hash_key(key: tl.tensor, n_slots: tl.tensor):
    return (((key ^ (key >> 29)) * 0x2545F4914F6CDD1D) >> 32).to(tl.int32) & (n_slots - 1)


@triton.jit(do_not_specialize=["n_slots"])
def _insert_kernel(
    slot_keys: tl.tensor,
    slot_rows: tl.tensor,
    n_slots: tl.tensor,
    entry_keys: tl.tensor,
    entry_slots: tl.tensor,
    row_keys: tl.tensor,
):
    entries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    key = tl.load(entry_keys + entries)
    first_slot, n_probes = _hash_key(key, n_slots), tl.zeros((TILE,), tl.int32)
    pending, is_owner = key != 0, entries < 0
    # tl.atomic_cas takes no mask, so a masked atomic_max on the row claims a free slot instead. A
    # lane that loses the claim rereads the slot until the owner's key is visible: the load must be
    # volatile, and the block must have an element for every thread.
    while tl.max(pending.to(tl.int32)) > 0:
        slot = (first_slot + n_probes) & (n_slots - 1)
        stored_key = tl.load(slot_keys + slot, pending, 0, volatile=True)
        is_free = pending & (stored_key == 0)
        claimed = is_free & (tl.atomic_max(slot_rows + slot, 1, is_free, sem="relaxed") == 0)
        tl.store(slot_keys + slot, key, claimed)
        is_owner |= claimed
        pending &= ~claimed & (stored_key != key)
        n_probes += (pending & (stored_key != 0)).to(tl.int32)
        pending &= n_probes < _MAX_PROBES
    tl.store(slot_rows + n_slots + 1 + tl.zeros_like(entries), 1, n_probes == _MAX_PROBES)
    slot, owners = (first_slot + n_probes) & (n_slots - 1), is_owner.to(tl.int32)
    rows = tl.atomic_add(slot_rows + n_slots, tl.sum(owners), sem="relaxed") + tl.cumsum(owners)
    tl.atomic_max(slot_rows + slot, rows, is_owner, sem="relaxed")
    tl.store(row_keys + rows, key, is_owner)
    tl.store(entry_slots + entries, tl.where(key != 0, slot, -1))


@triton.jit(do_not_specialize=["n_slots", "n_rows"])
def _link_kernel(
    slot_keys: tl.tensor,
    slot_rows: tl.tensor,
    n_slots: tl.tensor,
    row_keys: tl.tensor,
    key_steps: tl.tensor,
    neighbors: tl.tensor,
    n_rows: tl.tensor,
):
    """Look up each vertex's successor along one axis, and link the two in both directions."""
    rows, axis = tl.program_id(0) * _LINK_BLOCK + tl.arange(0, _LINK_BLOCK), tl.program_id(1)
    pending, exists = (rows > 0) & (rows < n_rows), rows < 0
    key = tl.load(row_keys + rows, pending, 0) + tl.load(key_steps + axis)
    slot, n_probes = _hash_key(key, n_slots), 0
    while (tl.max(pending.to(tl.int32)) > 0) & (n_probes < _MAX_PROBES):
        stored_key = tl.load(slot_keys + slot, pending, 0)
        exists |= pending & (stored_key == key)
        pending &= (stored_key != key) & (stored_key != 0)
        slot = (slot + pending.to(tl.int32)) & (n_slots - 1)
        n_probes += 1
    successors = tl.load(slot_rows + slot, exists, 0)
    neighbors += axis.to(tl.int64) * n_rows * 2
    tl.store(neighbors + rows * 2 + 1, successors, exists)
    tl.store(neighbors + successors * 2, rows, exists)
