import dask.array as da
import numpy as np
import pytest

import fieldwise as fw
from tests.support.blobs import create_labeled_image


def test_dask_tiles_on_torch_match_numba():
    image, _, logits = create_labeled_image(0, 4)
    image, logits = (np.tile(array, (8, 8, 1)) for array in (image, logits))
    dask_image = da.from_array(image, chunks=(128, 128, 3))
    parameters = fw.Parameters([fw.Smoothness(1, 2), fw.Appearance(1.5, 20, 3)])
    actual, expected = (
        fw.refine(dask_image, logits=logits, parameters=parameters, backend=name).marginals
        for name in ("torch", "numba")
    )
    assert actual.npartitions > 1
    np.testing.assert_allclose(actual.compute(), expected.compute(), atol=1e-4)
    with pytest.raises(fw.FieldwiseError, match="not available"):
        fw.refine(dask_image, logits=logits, device="cuda:99").labels.compute()
