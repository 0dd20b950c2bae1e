"""The results of ``refine_file`` and ``refine_directory``."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fieldwise.dense.model.parameters import Parameters


@dataclass(frozen=True, eq=False, kw_only=True)
class FileReport:
    """What ``refine_file`` did. ``str(report)`` is what the command prints.

    Attributes
    ----------
    image : Path
        The image, or its first channel file.
    outputs : mapping of str to Path
        The files that were written, under ``"labels"``, ``"marginals"`` and ``"plot"``.
    shape : tuple of int
        The spatial shape of the image.
    ignore : int or None
        The value that was taken as unknown, if the labels had one.
    relabeled_fraction : float
        The fraction of pixels whose label changed. Unknown and masked pixels are not counted.
    areas : mapping of int to (int, int)
        For each class id, its pixel count before and after.
    parameters : Parameters or tuple of Parameters
        The parameters that were used, including any estimates; one per image for a batch.
    n_tiles, n_reused_tiles : int
        The number of tiles, or 0 if there were none, and how many an earlier run had finished.
    seconds : float
        The duration of inference.
    """

    image: Path
    outputs: Mapping[str, Path]
    shape: tuple[int, ...]
    ignore: int | None
    relabeled_fraction: float
    areas: Mapping[int, tuple[int, int]]
    parameters: Parameters | tuple[Parameters, ...] | None
    seconds: float
    n_tiles: int = 0
    n_reused_tiles: int = 0

    @property
    def shrunk_classes(self) -> list[int]:
        """The ids of the classes that lost more than half of their area, the largest first."""
        ids = [key for key, (before, after) in self.areas.items() if 2 * after < before]
        return sorted(ids, key=lambda key: -self.areas[key][0])

    def __str__(self) -> str:
        text = f"Refined {'x'.join(map(str, self.shape))} pixels with {len(self.areas)} labels"
        text += f" ({self.ignore} taken as unknown)" * (self.ignore is not None)
        if self.n_tiles:
            reused = f" ({self.n_reused_tiles} from an earlier run)" * (self.n_reused_tiles > 0)
            text += f", in {self.n_tiles} tiles{reused},"
        lines = [
            f"{text} in {self.seconds:.2f} s.",
            f"Relabeled {self.relabeled_fraction:.1%} of the pixels"
            + ("." if self.ignore is None else " whose label was known."),
        ]
        for key in self.shrunk_classes:
            before, after = self.areas[key]
            lines.append(f"Class {key} lost most of its area: {before:,} pixels became {after:,}.")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectoryReport:
    """What ``refine_directory`` did. ``str(report)`` is the summary that the command prints.

    Attributes
    ----------
    written : tuple of FileReport
        The images that were refined, in order of their names.
    skipped : tuple of Path
        The images whose outputs from an earlier run are up to date.
    failed : mapping of Path to Exception
        The files that could not be paired or refined, each with its error.
    seconds : float
        The total duration.
    """

    written: tuple[FileReport, ...]
    skipped: tuple[Path, ...]
    failed: Mapping[Path, Exception]
    seconds: float

    def __str__(self) -> str:
        n_written, n_skipped = len(self.written), len(self.skipped)
        kept = f" Kept {n_skipped} from an earlier run, which are up to date." if n_skipped else ""
        if n_skipped and not (self.written or self.failed):
            return f"Refined no images.{kept}"
        lines = [
            f"Refined {n_written} of {n_written + len(self.failed)} images in {self.seconds:.2f} s."
            + kept
        ]
        if self.written:
            mean = sum(report.relabeled_fraction for report in self.written) / n_written
            lines.append(f"Relabeled {mean:.1%} of the pixels of an image, on average.")
        names_by_class: dict[int, list[str]] = {}
        for report in self.written:
            for key in report.shrunk_classes:
                names_by_class.setdefault(key, []).append(report.image.name)
        for key, names in sorted(names_by_class.items()):
            listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
            lines.append(f"Class {key} lost most of its area in {listed}.")
        return "\n".join(lines)
