"""Pairing the files of several directory trees by their relative paths."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.registry import get_stem, get_suffix, is_directory
from fieldwise.pipeline.alignment import is_nnunet_prediction
from fieldwise.pipeline.options import InputPaths
from fieldwise.pipeline.records import RECORD_DIRECTORY

_IGNORED_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "plans.pkl")
_METADATA_SUFFIXES = (
    *(".json", ".xml", ".yaml", ".yml", ".txt", ".csv", ".tsv", ".md", ".log", ".xmp", ".bval"),
    *(".bvec", ".msk", ".ovr", ".prj", ".rpb", ".imd", ".tab", ".wld", ".tfw", ".tifw", ".tiffw"),
    *(".pgw", ".pngw", ".jgw", ".jpgw"),
)
_CHANNEL_FILE = re.compile(r"(.+)_0000")

type Listing = dict[str, list[Path]]


class Pairing(NamedTuple):
    """The files of a data set, by their relative path without suffix, in sorted order."""

    inputs: dict[str, InputPaths]
    truths: dict[str, Path]
    failed: dict[Path, Exception]
    """The files that have no counterpart, or more than one."""


def pair_files(
    images: Path,
    kind: str,
    scores: Path,
    mask: Path | None,
    truths: Path | None = None,
    excluded: Collection[Path] = (),
) -> Pairing:
    """Pair the files under the given directories. ``mask`` may also be one file for all images.

    Hidden files, metadata files, the directories ``excluded``, and any of the given directories
    that lies within another are skipped. Images may be nnU-Net's channel files ``name_0000``,
    ``name_0001`` and so on.
    """
    directories = {"images": images, kind: scores} | ({"truths": truths} if truths else {})
    for name, path in directories.items():
        if not is_directory(path):
            raise FieldwiseError(f"{path} is not a directory, but {name} must be one.")
    if mask and is_directory(mask):
        directories["mask"], mask = mask, None
    skipped = {path.resolve() for path in (*directories.values(), *excluded, mask) if path}
    listings = {name: _list_tree(path, skipped) for name, path in directories.items()}
    listings[kind] = {key: _select_scores(paths, kind) for key, paths in listings[kind].items()}
    channels = _group_channel_files(listings["images"], listings[kind])
    pairing = Pairing({}, {}, {})
    for key in sorted(set().union(*listings.values())):
        files = {name: listing.get(key, []) for name, listing in listings.items()}
        first = next(paths[0] for paths in files.values() if paths)
        if duplicates := next((paths for paths in files.values() if len(paths) > 1), None):
            names = " and ".join(map(str, duplicates))
            pairing.failed[first] = FieldwiseError(f"{names} share a name. Keep one.")
        elif missing := [name for name, paths in files.items() if not paths]:
            pairing.failed[first] = FieldwiseError(
                f"{first} has no file of the same name in {directories[missing[0]]}."
            )
        else:
            file_mask = files["mask"][0] if "mask" in files else mask
            pairing.inputs[key] = InputPaths(
                channels.get(key, (first,)), kind, files[kind][0], file_mask
            )
            if truths:
                pairing.truths[key] = files["truths"][0]
    if not (pairing.inputs or pairing.failed):
        raise FieldwiseError(f"{images} has no files.")
    return pairing


def _list_tree(root: Path, skipped: Collection[Path]) -> Listing:
    listing: Listing = {}
    for prefix, path in _walk_tree(root, "", skipped, ()):
        listing.setdefault(prefix + get_stem(path), []).append(path)
    return listing


def _walk_tree(
    directory: Path, prefix: str, skipped: Collection[Path], ancestors: Sequence[Path]
) -> Iterator[tuple[str, Path]]:
    """Yield each data file with its relative directory. Links are followed, except in a cycle."""
    resolved = directory.resolve()
    if resolved in ancestors or (ancestors and resolved in skipped):
        return
    skipped_names = {path.name for path in skipped if path.parent == resolved}
    for name in sorted(path.name for path in directory.iterdir()):
        if name.startswith(".") or name.lower() in _IGNORED_NAMES or name in skipped_names:
            continue
        if is_directory(path := directory / name):
            # A subdirectory with records holds the outputs of an earlier run.
            if not (path / RECORD_DIRECTORY).exists():
                yield from _walk_tree(path, f"{prefix}{name}/", skipped, (*ancestors, resolved))
        elif not name.lower().endswith(_METADATA_SUFFIXES):
            yield prefix, path


def _select_scores(paths: list[Path], kind: str) -> list[Path]:
    """Choose among the probabilities, segmentation and properties that nnU-Net saves for a case."""
    if len(paths) == 1:
        return paths
    paths = [path for path in paths if get_suffix(path) != ".pkl"]
    if len(paths) == 2 and any(map(is_nnunet_prediction, paths)):
        return [path for path in paths if (get_suffix(path) == ".npz") != (kind == "labels")]
    return paths


def _group_channel_files(images: Listing, scores: Listing) -> dict[str, tuple[Path, ...]]:
    """Replace the channel files in ``images`` by their case, and return the files of each case."""
    channels = {}
    for key in list(images):
        match = _CHANNEL_FILE.fullmatch(key)
        if match and match[1] in scores and key not in scores and match[1] not in images:
            case, files = match[1], list[Path]()
            while len(images.get(name := f"{case}_{len(files):04}", ())) == 1:
                files += images.pop(name)
            if files:
                images[case], channels[case] = files[:1], tuple(files)
    return channels
