"""The options and the output handling that several commands share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fieldwise.core.class_ids import Ignore
from fieldwise.core.files import atomic_paths, check_outputs
from fieldwise.dense.model.parameters import PRESETS, Parameters
from fieldwise.pipeline.refine_file import check_plot_path as check_plot_path

type Decorator = Callable[[Any], Any]

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
FILE_OR_DIRECTORY = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(path_type=Path)
_PARAMETER_FILE_KEY = "fieldwise.parameter_file"
_SCORE_HELP = {
    "probabilities": "Probabilities. For two labels, a gray image is enough.",
    "logits": "Raw scores, where higher is more probable.",
    "energies": "Costs, where lower is more probable.",
    "labels": "Hard labels, such as a palette, gray or color PNG.",
}


def _load_parameters(
    context: click.Context, option: click.Parameter, name: str | None
) -> Parameters | None:
    if name is None:
        return None
    if Path(name).is_file():
        context.meta[_PARAMETER_FILE_KEY] = Path(name)
        return Parameters.load(name)
    if name not in PRESETS:
        raise click.BadParameter(
            f"{name!r} is no existing JSON file and no preset ({', '.join(PRESETS)})."
        )
    return Parameters.preset(name)


def _parse_spacing(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.replace(",", " ").split()))


def _parse_ignore(context: click.Context, option: click.Parameter, text: str) -> Ignore:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    return int(click.INT(text, option, context))


force_option = click.option("--force", is_flag=True, help="Replace outputs that exist.")
device_option = click.option(
    "--device", metavar="DEVICE", help="A torch device, such as cuda. By default, the CPU."
)
mask_option = click.option(
    "--mask", type=FILE_OR_DIRECTORY, help="Refine only where this is not zero."
)
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="By default, every core."
)
parameters_option = click.option(
    "--parameters",
    metavar="FILE|PRESET",
    callback=_load_parameters,
    help=f"A file from `fieldwise fit`, or one of {', '.join(PRESETS)}.",
)
evidence_option = click.option(
    "--evidence", type=INPUT, help="A UAI evidence file, whose variables are fixed at its labels."
)
group_option = click.option(
    "--group", metavar="NAME", help="The model's group in an HDF5 file that has several."
)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the click parameters of ``decorators``, in their order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def build_score_options(path_type: click.Path) -> Decorator:
    """Return the options that name the scores, of ``path_type``, and say how to read the files."""
    return combine_options(
        *(
            click.option(f"--{kind}", type=path_type, help=text)
            for kind, text in _SCORE_HELP.items()
        ),
        mask_option,
        click.option(
            "--label-axis",
            type=int,
            metavar="N",
            help="The scores' label axis, if neither the file nor the shapes determine it.",
        ),
        click.option("--channel-axis", type=int, metavar="N", help="The image's channel axis."),
        click.option(
            "--spacing",
            type=_parse_spacing,
            metavar="A,B,C",
            help="The voxel size along each spatial axis of the image, in its stored order.",
        ),
        click.option(
            "--ignore",
            callback=_parse_ignore,
            default="auto",
            metavar="N|none",
            help="The label of unknown pixels. By default 255, unless it is a gray level.",
        ),
        click.option(
            "--probability-scale",
            type=float,
            metavar="X",
            help="The stored value that means a probability of 1, such as 100 for percentages.",
        ),
        click.option(
            "--orientation",
            type=click.Choice(["upright", "stored"]),
            help="Whether the scores were computed with the image's EXIF rotation applied.",
        ),
        click.option(
            "--axis-order",
            type=click.Choice(["xyz", "zyx"]),
            help="The order of an array that accompanies a NIfTI volume: nibabel's or SimpleITK's.",
        ),
        click.option(
            "--background",
            type=float,
            metavar="SCORE",
            help="Add label 0 with this score, for scores that cover only the foreground classes.",
        ),
        click.option(
            "--resize",
            type=click.Choice(["stretch", "pad"]),
            help="How the image was resized for scores that have another aspect ratio.",
        ),
    )


dataset_options = combine_options(
    click.argument("images", type=DIRECTORY),
    click.argument("truths", type=DIRECTORY),
    build_score_options(DIRECTORY),
    click.option("--plot", type=OUTPUT, help="Also draw the scores of each class."),
    parameters_option,
    device_option,
    threads_option,
    force_option,
)
"""The arguments of ``SampleDirectory``, and the options that ``fit`` and ``evaluate`` share."""


def list_parameter_files() -> list[Path]:
    """Return the file that ``--parameters`` named in the current command, if it named one."""
    return list(filter(None, [click.get_current_context().meta.get(_PARAMETER_FILE_KEY)]))


@contextmanager
def atomic_outputs(
    outputs: Sequence[Path | None], inputs: Iterable[Path | None], force: bool
) -> Iterator[Callable[[Path], Path]]:
    """Check ``outputs``, and yield a function that returns the temporary path for each of them.

    The temporary files replace the outputs only if the whole block succeeds. None is skipped.
    """
    paths = list(filter(None, outputs))
    check_outputs(paths, [*filter(None, inputs), *list_parameter_files()], force)
    with atomic_paths(paths) as temporary_paths:
        yield dict(zip(paths, temporary_paths, strict=True)).__getitem__
