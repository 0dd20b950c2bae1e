from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import fieldwise as fw
from fieldwise.distributed import nearest_labels, tile_inference, tiling
from tests.support.blobs import create_labeled_image

IMAGE = data.coffee()[::3, ::4].copy()
GRID = IMAGE.shape[:2]
NOISE = np.random.default_rng(0).normal(size=(*GRID, 4)).astype(np.float32)
LOGITS = 10 * ndimage.gaussian_filter(NOISE, (4, 4, 0)) + NOISE / 2
NARROW = fw.Parameters([fw.Smoothness(1.5, 2), fw.Appearance((4, 3), 13, 3)], intensity_range=255)
MASK = ndimage.gaussian_filter(NOISE[..., 0], 8) > 0
MASK[:70, :70] = False
HARD_LABELS = np.where(NOISE[..., 1] > 1, 255, LOGITS.argmax(axis=-1))
VOLUME = np.random.default_rng(1).normal(size=(50, 9, 45, 4)).astype(np.float32)
SHEARED = replace(NARROW, terms=[fw.Smoothness(1, 3, transform=[[0.3, 0.1], [0, 1]])])
UNSCALED = fw.Parameters([fw.Appearance(3, 13, 3)], unary_weights=np.eye(4)[:3])

CASES = {
    "logits": {"logits": LOGITS},
    "masked": {"image": np.where(MASK[..., None], IMAGE, np.nan), "logits": LOGITS, "mask": MASK},
    "planes": {
        "image": IMAGE.T.swapaxes(1, 2),
        "channel_axis": 0,
        "energies": -LOGITS.T.swapaxes(1, 2),
    },
    "coarse batch": {"logits": LOGITS[::7, ::7].transpose(2, 0, 1)[None], "label_axis": 1},
    "sigmoid": {"logits": LOGITS[..., 0]},
    "hard labels": {"labels": HARD_LABELS, "n_labels": 4, "ignore": 255},
    "sheared": {"logits": LOGITS, "parameters": SHEARED},
    "far from zero": {"image": IMAGE + np.float32(1e5), "features": LOGITS, "parameters": UNSCALED},
    "coarse labels": {"labels": HARD_LABELS[::3, ::3], "n_labels": 4, "ignore": 255},
    "coarse map": {"logits": LOGITS[::5, ::5, 0]},
    "stretched": {"logits": LOGITS[::4, ::9], "label_axis": -1, "resize": "stretch"},
    "padded": {"logits": LOGITS[:130:5, :130:5], "label_axis": -1, "resize": "pad"},
    "multilabel": {
        "logits": LOGITS[::4, ::4].transpose(2, 0, 1),
        "label_axis": 0,
        "multilabel": True,
    },
    "background": {"logits": LOGITS, "background": 0.3},
    "masked image": {
        "image": np.ma.masked_invalid(np.where(MASK[..., None], IMAGE, np.nan)),
        "logits": LOGITS,
    },
    "masked coarse scores": {
        "logits": np.ma.masked_greater(LOGITS[::3, ::3], 1.8),
        "label_axis": -1,
    },
    "masked labels": {"labels": np.ma.masked_equal(HARD_LABELS, 255), "n_labels": 4},
    "batch": {
        "image": np.stack([IMAGE, IMAGE[::-1] // 2]),
        "logits": np.stack([LOGITS, 2 * LOGITS[::-1]]),
        "batch_axis": 0,
    },
    "volume": {
        "image": VOLUME[..., 0],
        "logits": VOLUME,
        "spacing": (2, 1, 2),
        "parameters": replace(NARROW, terms=[fw.Smoothness(2, 1), fw.Appearance(3, 40, 2)]),
    },
}


def convert_to_dask(arguments, chunks=20):
    return {
        name: da.from_array(value, chunks) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_tiles_agree_with_an_untiled_run(case):
    arguments = {"image": IMAGE, "parameters": NARROW} | CASES[case]
    untiled, tiled = fw.refine(**arguments), fw.refine(**convert_to_dask(arguments))
    assert tiled.labels.npartitions > 3
    assert (tiled.marginals.shape, tiled.n_iter) == (untiled.marginals.shape, untiled.n_iter)
    labels, marginals = dask.compute(tiled.labels, tiled.marginals)
    assert (labels.dtype, marginals.dtype) == (tiled.labels.dtype, tiled.marginals.dtype)
    assert np.mean(labels == untiled.labels) > 0.999
    assert np.abs(marginals - untiled.marginals).mean() < 2e-4


@pytest.mark.parametrize("case", [case for case in CASES if "parameters" not in CASES[case]])
def test_tiles_share_the_estimates_of_an_untiled_run(case, monkeypatch):
    monkeypatch.setattr(tiling, "_ESTIMATION_LIMITS", ((0, 1),))
    arguments = {"image": IMAGE} | CASES[case]
    untiled, tiled = fw.refine(**arguments), fw.refine(**convert_to_dask(arguments, 70))
    assert tiled.parameters == untiled.parameters


@pytest.mark.parametrize("seed", range(4))
def test_default_tiles_agree_with_an_untiled_run(seed):
    image, _, logits = create_labeled_image(seed, 3, (300, 330))
    coarse = logits[1::3, 1::3]
    arguments = [
        {"logits": coarse, "label_axis": -1},
        {"logits": logits, "mask": logits[..., 0] < 1.5},
        {"labels": coarse.argmax(-1), "n_labels": 3},
        {"logits": coarse, "label_axis": -1, "multilabel": True},
    ][seed] | {"image": image}
    untiled, tiled = fw.refine(**arguments), fw.refine(**convert_to_dask(arguments, 50))
    assert tiled.labels.npartitions > 3
    assert np.mean(tiled.labels.compute() == untiled.labels) > 0.999


def test_estimation_stops_once_it_has_enough_boundaries_and_continues_until_then(monkeypatch):
    monkeypatch.setattr(tile_inference, "_PIXELS_PER_ROUND", 0)
    monkeypatch.setattr(tile_inference, "_MIN_TILES_PER_ROUND", 2)
    monkeypatch.setattr(tiling, "_ESTIMATION_LIMITS", ((0, 1),))
    image, logits = np.tile(IMAGE[:64], (1, 12, 1)), np.tile(LOGITS[:64], (1, 12, 1))
    reads = []
    scores = da.from_array(logits, (64, 64, -1))
    scores = scores.map_blocks(lambda block: (reads.append(1), block)[1], meta=scores)
    fw.refine(image, logits=scores)
    assert 0 < len(reads) < scores.npartitions / 2

    logits[:, 20:] = 9, 0, 0, 0
    expected = fw.refine(image, logits=logits).parameters
    assert fw.refine(image, logits=da.from_array(logits)).parameters == expected


@pytest.mark.parametrize("max_cells", [2**20, 2**8])
def test_unknown_regions_larger_than_a_tile_take_the_nearest_label(max_cells, monkeypatch):
    monkeypatch.setattr(nearest_labels, "_MAX_CELLS", max_cells)
    labels = np.full((30, 800), 255, np.uint8)
    labels[:, :5], labels[:, -5:] = 1, 3
    arguments = {"image": np.zeros(labels.shape), "labels": labels, "n_labels": 4, "ignore": 255}
    actual = fw.refine(**convert_to_dask(arguments), parameters=NARROW).labels.compute()
    assert_array_equal(actual[:, :390], 1)
    assert_array_equal(actual[:, 410:], 3)
    arguments["labels"] = np.full_like(labels, 255)
    with pytest.raises(fw.FieldwiseError, match="nothing to refine"):
        fw.refine(**convert_to_dask(arguments), parameters=NARROW).labels.compute()


def test_query_planning_is_rejected():
    scores = da.from_array(LOGITS)
    with (
        dask.config.set({"array.query-planning": True}),
        pytest.raises(fw.FieldwiseError, match="query-planning"),
    ):
        fw.refine(IMAGE, logits=scores)


def test_one_tile_equals_an_untiled_run_and_accepts_numpy_arrays():
    tiled = fw.refine(IMAGE, logits=da.from_array(LOGITS))
    assert_array_equal(tiled.marginals, fw.refine(IMAGE, logits=LOGITS).marginals)


def test_absolute_parameters_read_only_the_scores_of_computed_tiles():
    reads = []

    def record_read(block):
        reads.append(block.shape)
        return block

    scores = da.from_array(LOGITS, (20, 20, -1)).map_blocks(record_read, meta=LOGITS[:0, :0, :0])
    result = fw.refine(da.from_array(IMAGE, 20), logits=scores, parameters=NARROW)
    assert not reads
    corner = result.marginals[:5, :5].compute()
    assert 0 < len(reads) < scores.npartitions / 2
    untiled = fw.refine(IMAGE, logits=LOGITS, parameters=NARROW)
    assert_allclose(corner, untiled.marginals[:5, :5], atol=1e-4)


def test_scores_are_read_after_the_intensity_pass():
    reads = []

    def create_recording_array(name, values):
        array = da.from_array(values, (20, 20, -1))
        return array.map_blocks(lambda block: (reads.append(name), block)[1], meta=array)

    image = create_recording_array("image", IMAGE)
    fw.refine(
        image, logits=create_recording_array("logits", LOGITS), parameters=NARROW
    ).labels.compute()
    assert reads.index("logits") >= image.npartitions


@pytest.mark.parametrize("name", ["image", "logits"])
def test_non_finite_value_is_reported_at_its_untiled_index(name):
    arguments = {"image": IMAGE.astype(float), "logits": LOGITS.copy()}
    arguments[name][120, 130] = np.nan
    with pytest.raises(fw.FieldwiseError, match=r"pixel \(120, 130\)"):
        fw.refine(**convert_to_dask(arguments), parameters=NARROW).labels.compute()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": HARD_LABELS}, "needs n_labels"),
        ({"logits": LOGITS[1:]}, "does not fit"),
        ({"logits": LOGITS, "mask": MASK.T}, "mask has shape"),
        ({"logits": LOGITS, "parameters": fw.Parameters([fw.Gaussian(IMAGE, 1)])}, "be tiled"),
    ],
)
def test_invalid_input_is_rejected_before_any_computation(arguments, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.refine(**convert_to_dask({"image": IMAGE} | arguments))
