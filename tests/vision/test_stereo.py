import numpy as np
import pytest
from scipy import ndimage

import fieldwise as fw


def create_pair(disparity):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).random((37, 130)), 1)
    return texture[:, 20:111], ndimage.shift(texture, (0, -disparity))[:, 20:111]


@pytest.mark.checked
@pytest.mark.parametrize("disparity", [-4, -2.5, 0, 3.3])
def test_match_stereo_finds_subpixel_disparities(disparity):
    result = fw.match_stereo(*create_pair(disparity), max_disparity=8, min_disparity=-8)
    interior = np.s_[:, 8:-8]
    assert np.abs(result.disparities - disparity)[interior].mean() < 0.1
    assert np.mean(np.abs(result.integer_disparities - disparity)[interior] < 1) > 0.99
    assert result.occluded[interior].mean() < 0.01


def test_match_stereo_ignores_hot_and_masked_pixels():
    left, right = create_pair(5)
    left[3, 50], right[10:20, 30:40] = 1e9, np.nan
    result = fw.match_stereo(left, np.ma.masked_invalid(right), max_disparity=8)
    assert np.mean(result.integer_disparities == 5) > 0.97
    assert result.occluded[10:20, 36:44].mean() > 0.9


def test_match_stereo_reports_swapped_views():
    left, right = create_pair(5)
    with pytest.raises(fw.FieldwiseError, match=r"swapped.*min_disparity=-8"):
        fw.match_stereo(right, left, max_disparity=8)
    with pytest.raises(fw.FieldwiseError, match=r"swapped.*max_disparity=8"):
        fw.match_stereo(left, right, max_disparity=0, min_disparity=-8)


def test_match_stereo_accepts_views_without_matches():
    left, right = np.random.default_rng(0).random((2, 30, 60))
    assert fw.match_stereo(left, right, 8).disparities.shape == (30, 60)
    assert np.isfinite(fw.match_stereo(np.ones((1, 3)), np.ones((1, 3)), 2).disparities).all()


@pytest.mark.parametrize(("maximum", "minimum"), [(3, 3), (91, 0), (3, -91), (2.5, 0)])
def test_match_stereo_rejects_an_invalid_range(maximum, minimum):
    with pytest.raises(fw.FieldwiseError, match="_disparity"):
        fw.match_stereo(*create_pair(0), maximum, minimum)
