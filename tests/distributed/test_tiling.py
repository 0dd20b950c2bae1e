import numpy as np
import pytest

import fieldwise as fw
from fieldwise.dense.model.axes import find_layout
from fieldwise.distributed.tiling import Tiling


def create_layout(grid):
    return find_layout(grid, (*grid, 5), "logits", None, -1, None)


@pytest.mark.parametrize("seed", range(10))
def test_cores_partition_the_image(seed):
    rng = np.random.default_rng(seed)
    grid = tuple(rng.integers(1, 40, rng.integers(1, 4)).tolist())
    parameters = fw.Parameters([fw.Smoothness(1.5, 1)])
    tiling = Tiling.plan(create_layout(grid), None, parameters, 5, int(rng.integers(3, 30)))
    counts, indices = np.zeros(grid, int), np.arange(np.prod(grid)).reshape(grid)
    for tile in tiling.list_tiles():
        counts[tile.core] += 1
        assert np.array_equal(indices[tile.window][tile.core_in_window], indices[tile.core])
    assert (counts == 1).all()


@pytest.mark.parametrize("n_channels", [4, 200])
@pytest.mark.parametrize("size", [20_000, 100_000])
def test_tile_memory_does_not_grow_with_the_raster(size, n_channels):
    tiling = Tiling.plan_if_needed(create_layout((size, size)), None, None, 5, None, n_channels)
    assert tiling.window_pixel_count * max(tiling.bytes_per_pixel, 8 * n_channels) <= 2**29
    # With many channels, cores shrink to their minimum of four halos, in windows of six.
    assert tiling.overlap < (2 if n_channels == 4 else (6 / 4) ** 2)
