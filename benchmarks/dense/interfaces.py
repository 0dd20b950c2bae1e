"""Each interface to dense inference against pydensecrf2, from tiny images to large ones."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

import fieldwise as fw
from benchmarks.dense.cases import build_parameters
from benchmarks.dense.speed import discard, prepare_script_inputs, run_script, run_without_caches
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.compat.pydensecrf import densecrf as drop_in
from fieldwise.torch import DenseCRFLayer

LOGITS_PATH = Path(__file__).parents[2] / "examples" / "coffee_logits.npy"
# Each has the size of the photo, and how often it is repeated along both axes.
SIZES = [((48, 32), 1), ((192, 128), 1), ((600, 400), 1), ((600, 400), 3)]


def create_calls(size, repeat_count):
    """Return the shape of the image, and the call of each interface by its title."""
    image = np.array(Image.fromarray(data.coffee()).resize(size))
    image = np.tile(image, (repeat_count, repeat_count, 1))
    coarse = torch.from_numpy(np.load(LOGITS_PATH)).float().tile(repeat_count, repeat_count)
    planes = torch.nn.functional.interpolate(coarse[None], image.shape[:2], mode="bilinear")
    logits, channels = planes[0].permute(1, 2, 0).numpy().copy(), torch.tensor(image).movedim(-1, 0)
    parameters, refine = build_parameters("README"), partial(fw.refine, threads=1)
    script = partial(run_script, *prepare_script_inputs(image, logits, "README"))
    layer = DenseCRFLayer(len(coarse), parameters).requires_grad_(False)
    return image.shape, {
        "pydensecrf ms": script,
        "`refine`": partial(refine, image, logits=logits, parameters=parameters),
        "Drop-in": partial(script, library=drop_in, threads=1),
        "CPU tensors": partial(
            refine, channels, logits=planes[0], channel_axis=0, label_axis=0, parameters=parameters
        ),
        "Layer": partial(layer, planes, channels[None].float()),
        "Default model": partial(refine, image, logits=coarse.numpy(), label_axis=0),
        "Default, hard labels": partial(refine, image, labels=logits.argmax(-1)),
    }


@benchmark
def time_interfaces(rounds):
    """Speed-up over pydensecrf2 of each interface on one thread, on a network's 5 labels."""
    torch.set_num_threads(1)
    for index, size in enumerate(SIZES):
        shape, calls = create_calls(*size)
        if index == 0:
            print_header("Image", *calls)
        functions = [partial(run_without_caches, partial(discard, call)) for call in calls.values()]
        (peer, *times), _ = measure_best_times(functions, 1 + rounds)
        ratios = (f"{peer / time:.1f}×" for time in times)
        print_row(f"{shape[1]}×{shape[0]}", f"{1000 * peer:.1f}", *ratios)
