"""The axis order of volumes, and nnU-Net's directories."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.special import softmax

import fieldwise as fw

pytestmark = pytest.mark.usefixtures("run")
AFFINE = np.diag([-1, 1, 2.0, 1])
SPACING = (1, 1, 2)


def create_volume(shape):
    """Return an image of two channels, and probabilities of three labels, both channels last."""
    values = np.random.default_rng(0).normal(size=(*shape, 5)).astype(np.float32)
    return values[..., :2], softmax(values[..., 2:], axis=-1)


def write_nifti(path, values):
    nibabel.save(nibabel.Nifti1Image(values, AFFINE), path)


def write_nnunet_directories(shape, reader_name="SimpleITKIO"):
    image, probabilities = create_volume(shape)
    for name in ("imagesTs", "predictions"):
        Path(name).mkdir()
    for channel in range(2):
        write_nifti(f"imagesTs/case_0001_{channel:04}.nii.gz", image[..., channel])
    np.savez_compressed("predictions/case_0001.npz", probabilities=probabilities.T)
    write_nifti("predictions/case_0001.nii.gz", probabilities.argmax(-1).astype(np.uint8))
    Path("predictions/case_0001.pkl").write_bytes(b"never loaded")
    Path("predictions/plans.json").write_text(json.dumps({"image_reader_writer": reader_name}))
    for name in ("dataset.json", "predict_from_raw_data_args.json"):
        Path("predictions", name).write_text("{}")
    return image, probabilities


@pytest.mark.parametrize("shape", [(8, 8, 8), (6, 7, 9)])
@pytest.mark.parametrize("kind", ["probabilities", "labels"])
def test_nnunet_predictions_are_read_as_they_are(run, shape, kind):
    image, probabilities = write_nnunet_directories(shape)
    run(f"refine imagesTs --{kind} predictions -o out")
    scores = probabilities if kind == "probabilities" else probabilities.argmax(-1)
    output = nibabel.load("out/case_0001.nii.gz")
    assert_array_equal(output.dataobj, fw.refine(image, spacing=SPACING, **{kind: scores}).labels)
    assert_array_equal(output.affine, AFFINE)


def test_nnunet_probabilities_of_a_reoriented_image_are_rejected(run):
    write_nnunet_directories((8, 8, 8), "NibabelIOWithReorient")
    assert "RAS" in run("refine imagesTs --probabilities predictions -o out", False).stderr


def test_nnunet_2d_probabilities_lose_their_singleton_axis(run):
    image, probabilities = (values[0] for values in create_volume((1, 12, 14)))
    image = (image[..., 0] * 30 + 128).astype(np.uint8)
    for name in ("images", "predictions"):
        Path(name).mkdir()
    Image.fromarray(image).save("images/a_0000.png")
    np.savez("predictions/a.npz", probabilities=np.moveaxis(probabilities, -1, 0)[:, None])
    run("refine images --probabilities predictions -o out")
    with Image.open("out/a.png") as output:
        assert_array_equal(output, fw.refine(image, probabilities=probabilities).labels)


@pytest.mark.parametrize("order", ["xyz", "zyx"])
@pytest.mark.parametrize("shape", [(8, 7, 8), (6, 7, 9)])
def test_axis_order_follows_the_shapes_or_the_option(run, run_rejected, shape, order):
    image, probabilities = create_volume(shape)
    mask = image[..., 0] > -1
    write_nifti("image.nii", image)
    np.save("scores.npy", probabilities if order == "xyz" else probabilities.T)
    np.save("mask.npy", mask if order == "xyz" else mask.T)
    line = "refine image.nii --probabilities scores.npy --mask mask.npy -o out.npy"
    if shape == shape[::-1]:
        assert "--axis-order zyx" in run_rejected(line)
        line += f" --axis-order {order}"
    run(line)
    expected = fw.refine(image, probabilities=probabilities, spacing=SPACING, mask=mask)
    assert_array_equal(np.load("out.npy"), expected.labels)


@pytest.mark.parametrize("suffix", [".tif", ".zarr", ".npz", ".nii.gz"])
@pytest.mark.parametrize("source", ["image.nii", "image.tif"])
def test_outputs_record_their_axes_and_can_be_read_back(suffix, source):
    """Every axis has length 3, so only the recorded axes can tell them apart."""
    image, probabilities = create_volume((3, 3, 3))
    write_nifti("image.nii", image[..., 0])
    write_nifti("scores.nii", probabilities)
    tifffile.imwrite("image.tif", image[..., 0].T, imagej=True, metadata={"axes": "ZYX"})
    outputs = {"output": f"labels{suffix}", "marginals": f"q{suffix}"}
    fw.refine_file(source, probabilities="scores.nii", **outputs)
    fw.refine_file(source, probabilities="scores.nii", output="expected.npy")
    unary_only = fw.Parameters([], max_iter=0)
    for kind, path in zip(("labels", "probabilities"), outputs.values(), strict=True):
        fw.refine_file(source, **{kind: path}, output=f"{kind}.npy", parameters=unary_only)
        assert_array_equal(np.load(f"{kind}.npy"), np.load("expected.npy"))


def test_coarse_planes_are_not_mistaken_for_a_coarse_volume(run_rejected):
    tifffile.imwrite("image.tif", np.zeros((3, 20, 24), np.uint16), photometric="minisblack")
    np.save("logits.npy", np.zeros((2, 10, 12)))
    assert "--label-axis" in run_rejected("refine image.tif --logits logits.npy -o out.npy")


def test_labels_with_an_exif_orientation_determine_that_of_the_image():
    image = (create_volume((1, 12, 14))[0][0, ..., 0] * 30 + 128).astype(np.uint8)
    labels, exif = (image > 128).astype(np.uint8), Image.Exif()
    exif[274] = 3
    for name, values in (("image", image), ("labels", labels)):
        Image.fromarray(values[::-1, ::-1]).save(f"{name}.png", exif=exif)
    fw.refine_file("image.png", labels="labels.png", output="out.npy")
    assert_array_equal(np.load("out.npy"), fw.refine(image, labels=labels).labels)
