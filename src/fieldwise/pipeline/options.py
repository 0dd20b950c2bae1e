"""The paths of one image's inputs, and the options that say how to read them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from fieldwise.core.checks import validate_choice, validate_integer
from fieldwise.core.class_ids import Ignore
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.base import AxisOrder
from fieldwise.io.rasters.registry import list_sidecars

type PathLike = str | os.PathLike[str]
type Orientation = Literal["upright", "stored"]
type Resize = Literal["stretch", "pad"]


class InputPaths(NamedTuple):
    """The files of one image. ``kind`` is the argument of ``refine`` that ``scores`` is for."""

    images: tuple[Path, ...]
    """One file, or one for each channel."""
    kind: str
    scores: Path
    mask: Path | None = None

    def list_files(self) -> list[Path]:
        """Return every file whose content affects the result, including sidecars."""
        paths = [*self.images, self.scores, *filter(None, [self.mask])]
        return [file for path in paths for file in (path, *list_sidecars(path))]


class ReadKeywords(TypedDict, total=False):
    """The fields of ``ReadOptions`` that every public reader of files accepts as keywords."""

    label_axis: int | None
    channel_axis: int | None
    spacing: tuple[float, ...] | None
    ignore: Ignore
    probability_scale: float | None
    orientation: Orientation | None
    axis_order: AxisOrder | None
    background: float | None
    resize: Resize | None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of ``refine_file`` that say how to interpret the files."""

    label_axis: int | None = None
    channel_axis: int | None = None
    batch_axis: int | None = None
    spacing: tuple[float, ...] | None = None
    ignore: Ignore = "auto"
    probability_scale: float | None = None
    orientation: Orientation | None = None
    axis_order: AxisOrder | None = None
    multilabel: bool = False
    background: float | None = None
    resize: Resize | None = None

    def __post_init__(self) -> None:
        if self.spacing is not None:
            object.__setattr__(self, "spacing", tuple(map(float, np.ravel(self.spacing))))
        if self.ignore not in ("auto", None):
            object.__setattr__(
                self, "ignore", validate_integer(self.ignore, "ignore", minimum=-(2**63))
            )
        if self.probability_scale is not None and not 0 < self.probability_scale < np.inf:
            raise FieldwiseError(
                f"probability_scale must be positive and finite; got {self.probability_scale}.",
                parameter="probability_scale",
            )
        if self.orientation is not None:
            validate_choice(self.orientation, "orientation", ("upright", "stored"))
        if self.axis_order is not None:
            validate_choice(self.axis_order, "axis_order", ("xyz", "zyx"))


def select_scores(**candidates: PathLike | None) -> tuple[str, Path]:
    """Return the name and the path of the one argument in ``candidates`` that is not None."""
    selected = [(kind, Path(path)) for kind, path in candidates.items() if path is not None]
    if len(selected) != 1:
        names = ", ".join(f"{kind}=" for kind in candidates)
        raise FieldwiseError(f"Pass exactly one of {names}.")
    return selected[0]


def check_inputs_exist(**paths: Path | None) -> None:
    """Raise ``FileNotFoundError``, naming the argument, if one of ``paths`` does not exist."""
    for name, path in paths.items():
        if path is not None and not path.exists():
            raise FileNotFoundError(f"The path of {name} does not exist: {path}")
