import stat
from pathlib import Path

import pytest

from fieldwise import FieldwiseError
from fieldwise.core.files import atomic_path, atomic_paths, check_outputs


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "a.npy"
    path.touch()
    path.chmod(mode)
    with atomic_path(path) as temporary_path:
        temporary_path.write_text("new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, "new")


def test_sidecars_are_replaced_or_removed_with_their_file(tmp_path):
    for name in ("a.tif", "a.tif.ovr", "a.tif.aux.xml", "a.tfw", "a.json", "b.tif.ovr"):
        (tmp_path / name).write_text("old")
    with atomic_path(tmp_path / "a.tif") as temporary_path:
        temporary_path.write_text("new")
        Path(f"{temporary_path}.aux.xml").write_text("new")
    assert list_names(tmp_path) == ["a.json", "a.tif", "a.tif.aux.xml", "b.tif.ovr"]
    assert (tmp_path / "a.tif.aux.xml").read_text() == "new"


def test_world_file_of_another_tiff_is_kept(tmp_path):
    for name in ("a.tif", "a.tiff", "a.tfw"):
        (tmp_path / name).touch()
    with atomic_path(tmp_path / "a.tif") as temporary_path:
        temporary_path.touch()
    assert (tmp_path / "a.tfw").exists()


def test_failure_replaces_none_of_several_outputs(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    paths[0].write_text("old")

    def write_outputs():
        with atomic_paths(paths) as (first, second):
            first.write_text("new")
            (second / "missing" / "file").write_text("new")

    with pytest.raises(FileNotFoundError):
        write_outputs()
    assert (list_names(tmp_path), paths[0].read_text()) == (["a"], "old")


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("a.zarr", "a.zarr/x.npy"),
        ("a.zarr/x.npy", "a.zarr"),
        ("b.tif", "b.tif.msk"),
        ("b.tif.msk", "link"),
    ],
)
def test_output_that_overlaps_an_input_is_rejected_with_force(tmp_path, output, source):
    (tmp_path / "a.zarr").mkdir()
    for name in ("a.zarr/.zarray", "a.zarr/x.npy", "b.tif.msk"):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("b.tif.msk")
    with pytest.raises(FieldwiseError, match="never replaced"):
        check_outputs([tmp_path / output], [tmp_path / source], force=True)
