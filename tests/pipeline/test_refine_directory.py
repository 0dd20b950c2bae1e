import importlib
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

import fieldwise as fw
from fieldwise.distributed import executors
from fieldwise.pipeline import records, refine_directory, request

LINE = "refine images --logits scores -o out"
NAMES = ["a.1", "a.2", "b c", "é"]


def create_inputs(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(20, 24, 3), dtype=np.uint8), rng.normal(size=(20, 24, 4))


@pytest.fixture(autouse=True)
def directories(run):
    for directory in ("images", "scores"):
        Path(directory).mkdir()
    for seed, name in enumerate(NAMES):
        image, logits = create_inputs(seed)
        Image.fromarray(image).save(f"images/{name}.{'PNG' if seed % 2 else 'tif'}")
        np.save(f"scores/{name}.npy", logits)
    for name in (".DS_Store", "._a.1.tif", "Thumbs.db", "a.1.tif.ovr", "README.md"):
        Path("images", name).touch()


def list_names(directory="out"):
    return sorted(path.name for path in Path(directory).glob("[!.]*"))


def read_png(path):
    with Image.open(path) as image:
        return np.asarray(image)


def refine_again(**arguments):
    """Refine the directories, and return the names of the images that were refined."""
    report = fw.refine_directory("images", logits="scores", output="out", **arguments)
    assert not report.failed
    return [item.image.stem for item in report.written]


@pytest.mark.parametrize("memory", [2**32, 1], ids=["concurrent", "sequential"])
def test_each_image_gets_labels_and_marginals(run, monkeypatch, memory):
    monkeypatch.setattr(executors, "get_available_memory", lambda: memory)
    assert "Refined 4 of 4" in run(f"{LINE} --marginals deep/er").stdout
    assert list_names() == [f"{name}.png" for name in NAMES]
    for seed, name in enumerate(NAMES):
        image, logits = create_inputs(seed)
        expected = fw.refine(image, logits=logits)
        assert_array_equal(read_png(f"out/{name}.png"), expected.labels)
        assert_array_equal(np.load(f"deep/er/{name}.npy"), expected.marginals)


@pytest.mark.parametrize("has_invalid_file", [False, True])
def test_images_of_equal_shape_are_refined_as_a_batch(monkeypatch, has_invalid_file):
    batch_sizes = []

    def record_batch_size(image, **arguments):
        batch_sizes.append(1 if arguments["batch_axis"] is None else len(image))
        return fw.refine(image, **arguments)

    monkeypatch.setattr(refine_directory, "get_group_size", lambda device: 8)
    monkeypatch.setattr(request, "refine", record_batch_size)
    image, logits = create_inputs(0)
    Image.fromarray(image[:9]).save("images/small.png")
    np.save("scores/small.npy", logits[:9])
    if has_invalid_file:
        np.save("scores/é.npy", logits * np.nan)
    report = fw.refine_directory("images", logits="scores", output="out", marginals="q")
    assert batch_sizes == [4] + [1] * (1 + 4 * has_invalid_file)
    assert [path.stem for path in report.failed] == ["é"] * has_invalid_file
    for seed, name in enumerate(NAMES[:3]):
        image, logits = create_inputs(seed)
        expected = fw.refine(image, logits=logits)
        assert_array_equal(read_png(f"out/{name}.png"), expected.labels)
        assert_array_equal(np.load(f"q/{name}.npy"), expected.marginals)
        assert report.written[seed].parameters == expected.parameters


def test_volume_keeps_its_format(run):
    volume, logits = np.random.default_rng(0).normal(size=(2, 5, 6, 7))
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), "images/v.nii.gz")
    np.save("scores/v.npy", logits)
    run(LINE)
    expected = fw.refine(volume, logits=logits, spacing=(1, 1, 1)).labels
    assert_array_equal(nibabel.load("out/v.nii.gz").dataobj, expected)
    assert "Kept 5" in run(LINE).stdout


def test_subdirectories_keep_their_structure():
    for seed, directory in enumerate(["x/y", "z"], start=10):
        image, logits = create_inputs(seed)
        for root, values in (("images", image), ("scores", logits)):
            Path(root, directory).mkdir(parents=True)
            np.save(Path(root, directory, "a.2.npy"), values)
    Path("images/x/cycle").symlink_to(Path("images").absolute())
    assert len(refine_again()) == 6
    assert_array_equal(read_png("out/z/a.2.png"), fw.refine(image, logits=logits).labels)
    assert list_names("out/x/y") == ["a.2.png"]


def test_failed_files_do_not_stop_others_and_rerun_writes_only_missing_outputs(run):
    original = {path: path.read_bytes() for path in map(Path, ["scores/a.1.npy", "scores/é.npy"])}
    Path("scores/a.1.npy").write_bytes(b"damaged")
    Path("scores/é.npy").unlink()
    report = run(LINE, succeeds=False).stderr
    assert "a.1.tif: scores/a.1.npy is truncated" in report.replace("\\", "/")
    assert "é.PNG has no file of the same name" in report
    assert list_names() == ["a.2.png", "b c.png"]

    for path, content in original.items():
        path.write_bytes(content)
    Image.new("L", (24, 20), 9).save("out/a.2.png")
    assert "Refined 2 of 2" in run(LINE).stdout
    run(f"{LINE} --marginals q")
    assert len(list_names()) == len(list_names("q")) == 4
    assert (read_png("out/a.2.png") == 9).all()
    assert "Refined 4 of 4" in run(f"{LINE} --force").stdout
    assert (read_png("out/a.2.png") < 4).all()


@pytest.mark.parametrize("max_checksummed_bytes", [0, 2**20])
def test_rerun_writes_outputs_whose_inputs_changed(monkeypatch, max_checksummed_bytes):
    monkeypatch.setattr(records, "_MAX_CHECKSUMMED_INPUT_BYTES", max_checksummed_bytes)
    assert refine_again() == NAMES
    assert refine_again() == []
    image, logits = create_inputs(1)
    stat = Path("scores/a.2.npy").stat()
    np.save("scores/a.2.npy", -logits)
    os.utime("scores/a.2.npy", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert refine_again() == ["a.2"]
    assert_array_equal(read_png("out/a.2.png"), fw.refine(image, logits=-logits).labels)


def test_rerun_follows_options_and_parameters():
    refine_again()
    np.save("mask.npy", np.ones((20, 24)))
    preset = fw.Parameters.preset("irn")
    for arguments in ({"parameters": preset}, {"spacing": (1, 2)}, {"mask": "mask.npy"}, {}):
        assert refine_again(**arguments) == NAMES
        assert refine_again(**arguments, threads=1) == []


def test_rerun_keeps_outputs_of_copied_directories(monkeypatch):
    refine_again()
    for name in ("images", "scores", "out"):
        shutil.copytree(name, f"copy/{name}", copy_function=shutil.copyfile)
    monkeypatch.chdir("copy")
    assert refine_again() == []


def test_rerun_replaces_damaged_outputs():
    refine_again()
    paths = [Path(f"out/{name}.png") for name in NAMES]
    expected = [path.read_bytes() for path in paths]
    paths[0].write_bytes(b"")
    paths[1].write_bytes(expected[1][:-40])
    modification_time = paths[2].stat().st_mtime_ns
    paths[2].write_bytes(expected[2][:-1] + b"x")
    os.utime(paths[2], ns=(modification_time, modification_time))
    assert refine_again() == NAMES[:3]
    assert [path.read_bytes() for path in paths] == expected


def test_rerun_replaces_zarr_output_that_lost_a_chunk_and_removes_the_earlier_format():
    refine_again()
    Path("images/a.1.tif").unlink()
    zarr.save_array("images/a.1.zarr", create_inputs(0)[0])
    assert refine_again() == ["a.1"]
    assert list_names()[:2] == ["a.1.zarr", "a.2.png"]
    Path("out/a.1.zarr/c/0/0").unlink()
    assert refine_again() == ["a.1"]
    assert refine_again() == []


def test_foreign_and_edited_files_need_force(run):
    Path("out").mkdir()
    Path("out/a.1.png").write_bytes(b"another program's")
    assert "a.1.png exists. Choose another name, or pass --force" in run(LINE, False).stderr
    Image.new("L", (24, 20), 9).save("out/a.2.png")
    np.save("scores/a.2.npy", create_inputs(9)[1])
    report = fw.refine_directory("images", logits="scores", output="out")
    assert [path.stem for path in report.failed] == ["a.1", "a.2"]
    assert Path("out/a.1.png").read_bytes() == b"another program's"
    assert (read_png("out/a.2.png") == 9).all()


def test_rerun_recovers_from_interruption_between_record_and_output(monkeypatch):
    refine_again()
    image, logits = create_inputs(1)
    np.save("scores/a.2.npy", -logits)
    save = records.OutputRecord.save

    def save_and_fail(*arguments):
        save(*arguments)
        raise OSError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(records.OutputRecord, "save", save_and_fail)
        assert fw.refine_directory("images", logits="scores", output="out").failed
    assert refine_again() == ["a.2"]
    assert_array_equal(read_png("out/a.2.png"), fw.refine(image, logits=-logits).labels)


def test_force_never_replaces_the_input_of_another_image():
    image, logits = create_inputs(0)
    for root, values in (("images", image), ("scores", logits)):
        Path(root, "images").mkdir()
        np.save(Path(root, "images/new.npy"), values)
    Image.fromarray(image).save("images/new.png")
    np.save("scores/new.npy", logits)
    report = fw.refine_directory("images", logits="scores", output=".", force=True)
    assert list(report.failed) == [Path("images/images/new.npy")]
    assert_array_equal(read_png("images/new.png"), image)


def test_one_mask_serves_all_images_and_output_may_be_inside_images(run):
    image, logits = create_inputs(0)
    np.save("mask.npy", mask := logits[..., 0] > 0)
    for _ in range(2):
        run("refine images --logits scores --mask mask.npy -o images/out")
    expected = fw.refine(image, logits=logits, mask=mask).labels
    assert_array_equal(read_png("images/out/a.1.png"), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("refine images --logits scores -o images --force", "is an input"),
        ("refine images --logits scores --mask . -o . --force", "is an input"),
        ("refine images --logits scores -o scores/é.npy", "must be one too"),
        ("refine images --logits scores/é.npy -o out", "must be one too"),
        ("refine images/é.PNG --logits scores -o out.png", "is a directory"),
        (f"{LINE} --marginals out", "same directory"),
        (f"{LINE} --plot p.png", "one image"),
    ],
)
def test_invalid_arguments_give_one_line_and_change_no_file(run_rejected, line, message):
    assert message in run_rejected(line)


def test_repeated_task_replaces_its_own_output(tmp_path, monkeypatch):
    """A cluster runs a task again if its worker is lost before it reports the result."""
    module = importlib.import_module("fieldwise.pipeline.refine_directory")
    refine_group = module.refine_group

    def refine_twice(*arguments, **options):
        refine_group(*arguments, **options)
        return refine_group(*arguments, **options)

    monkeypatch.setattr(module, "refine_group", refine_twice)
    rng, root = np.random.default_rng(0), tmp_path / "repeated"
    for name, shape in (("inputs", (12, 14, 3)), ("scores", (12, 14, 4))):
        (root / name).mkdir(parents=True)
        np.save(root / name / "a.npy", rng.random(shape, np.float32))
    report = fw.refine_directory(root / "inputs", logits=root / "scores", output=root / "labels")
    assert (len(report.written), len(report.failed)) == (1, 0)
