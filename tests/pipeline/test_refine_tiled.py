import numpy as np
import pytest
import rasterio
from numpy.testing import assert_array_equal

import fieldwise as fw
from fieldwise.distributed import tiling
from fieldwise.pipeline.tile_store import TileStore
from tests.support.blobs import create_labeled_image

IMAGE, _, LOGITS = create_labeled_image(0, 3, (150, 180))
COARSE = LOGITS[1::3, 1::3]
NARROW = fw.Parameters([fw.Smoothness(1, 2), fw.Appearance(3, 13, 3)], intensity_range=255)
CASES = {
    "coarse": {"logits": COARSE, "label_axis": -1},
    "coarse map": {"logits": COARSE[..., 0]},
    "masked": {"logits": LOGITS, "mask": LOGITS[..., 0] < 1.5},
    "masked, absolute": {"logits": LOGITS, "mask": LOGITS[..., 0] < 1.5, "parameters": NARROW},
    "hard labels": {"labels": LOGITS.argmax(-1).astype(np.uint8)},
    "multilabel": {"logits": COARSE, "label_axis": -1, "multilabel": True},
    "background": {"logits": COARSE, "label_axis": -1, "background": 0.5},
    "padded": {"logits": COARSE[:, :50], "label_axis": -1, "resize": "pad"},
}


@pytest.fixture
def refine_arrays(tmp_path):
    """Return a function that saves its arrays, refines the files, and loads the labels."""

    def refine(arguments, image=IMAGE, **options):
        arguments = {"image": image} | arguments
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = tmp_path / f"{name}.npy"
                if not arguments[name].exists():
                    np.save(arguments[name], value)
        output = tmp_path / "output.npy"
        report = fw.refine_file(
            arguments.pop("image"), output=output, force=True, **arguments, **options
        )
        return report, np.load(output)

    return refine


@pytest.mark.parametrize("case", CASES)
def test_tiled_files_agree_with_an_untiled_run(refine_arrays, case):
    expected_report, expected = refine_arrays(CASES[case])
    report, labels = refine_arrays(CASES[case], tile=70)
    assert report.n_tiles == 9
    assert report.parameters == expected_report.parameters
    assert np.mean(labels == expected) > 0.999
    assert report.relabeled_fraction == pytest.approx(expected_report.relabeled_fraction, abs=1e-3)


def test_tiled_volume_agrees_with_an_untiled_run(refine_arrays):
    image, _, logits = create_labeled_image(1, 2, (90, 80))
    image, logits = (
        np.stack([np.roll(x, k, 0) for k in range(8)]) for x in (image[..., 0], logits)
    )
    arguments = {"logits": logits, "spacing": (3, 1, 1)}
    _, expected = refine_arrays(arguments, image)
    report, labels = refine_arrays(arguments, image, tile=45)
    assert report.n_tiles == 4
    assert np.mean(labels == expected) > 0.999


@pytest.mark.parametrize("parameters", [None, NARROW], ids=["default", "absolute"])
def test_tiles_without_a_known_label_are_filled(refine_arrays, parameters):
    labels = np.full((30, 900), 255, np.uint8)
    labels[:, :5], labels[:, -5:] = 0, 3
    arguments = {"labels": labels, "parameters": parameters}
    _, actual = refine_arrays(arguments, np.tile(IMAGE[:30], (1, 5, 1)), tile=100)
    assert_array_equal(actual[:, :400], 0)
    assert_array_equal(actual[:, 500:], 3)


@pytest.mark.parametrize("name", ["labels", "changes"])
@pytest.mark.parametrize("size", [0, 20, 130])
def test_rerun_recomputes_only_a_truncated_tile(refine_arrays, tmp_path, monkeypatch, name, size):
    arguments = {"logits": LOGITS, "parameters": NARROW, "tile": 70}
    with monkeypatch.context() as patch:
        patch.setattr(TileStore, "__getitem__", lambda *args: 1 / 0)
        with pytest.raises(Exception, match="division by zero"):
            refine_arrays(arguments)
    path = min(tmp_path.glob(f".*/{name}-*"))
    path.write_bytes(path.read_bytes()[:size])
    report, labels = refine_arrays(arguments)
    assert (report.n_tiles, report.n_reused_tiles) == (9, 8)
    assert not list(tmp_path.glob(".partial*"))
    assert_array_equal(labels, refine_arrays(arguments)[1])


@pytest.mark.parametrize("seed", range(5))
def test_tile_store_returns_any_window(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values, tile_shape = rng.random((11, 13, 3)), tuple(rng.integers(2, 12, 2).tolist())
    store = TileStore(tmp_path, "values", values.shape, values.dtype, tile_shape)
    for row in range(0, 11, tile_shape[0]):
        for column in range(0, 13, tile_shape[1]):
            assert not store.has_tile((row, column))
            store.write_tile((row, column), values[row:, column:][: tile_shape[0], : tile_shape[1]])
            assert store.has_tile((row, column))
    window = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in values.shape)
    assert_array_equal(store[window], values[window])


@pytest.mark.parametrize("options", [{}, {"multilabel": True}, {"marginals": "marginals.npy"}])
@pytest.mark.parametrize("n_valid_columns", [60, 0])
def test_nodata_tiles_agree_with_an_untiled_run(tmp_path, monkeypatch, options, n_valid_columns):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tiling, "_ESTIMATION_LIMITS", ((1, 1),))
    # Only the last columns have data, so most tiles have none, the first one included.
    is_valid = np.arange(360) >= 360 - n_valid_columns
    bands = np.moveaxis(np.tile(IMAGE[:40].clip(1), (1, 2, 1)), -1, 0) * is_valid
    profile = {"dtype": "uint8", "nodata": 0, "transform": rasterio.Affine.scale(2)}
    with rasterio.open("image.tif", "w", "GTiff", 360, 40, 3, **profile) as raster:
        raster.write(bands.astype(np.uint8))
    np.save("logits.npy", np.tile(LOGITS[:40], (1, 2, 1)))
    options = options | {"logits": "logits.npy", "force": True}
    expected, actual = (
        fw.refine_file("image.tif", output=f"{tile}.npy", tile=tile, **options)
        for tile in (None, 60)
    )
    assert (actual.n_tiles, actual.parameters) == (6, expected.parameters)
    assert np.mean(np.load("60.npy") == np.load("None.npy")) > 0.999
    assert (np.load("60.npy")[:, ~is_valid] == 255).all()
    assert np.abs(np.subtract([*actual.areas.values()], [*expected.areas.values()])).max() <= 5
