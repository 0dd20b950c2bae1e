"""The back ends on a CUDA device, and the torch layer on the CPU."""

from dataclasses import replace
from functools import partial

import torch

import fieldwise as fw
from benchmarks.dense.cases import FURTHER, STANDARD, build_parameters
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.torch import DenseCRFLayer

LARGE = replace(STANDARD[4], n_labels=21)
# Each has a case, a batch size, and whether the estimated default replaces the case's settings.
GPU_JOBS = [
    *((case, size, False) for case, size in [(STANDARD[0], 16), (STANDARD[0], 1), (LARGE, 1)]),
    *((case, size, True) for case, size in [(STANDARD[0], 16), (STANDARD[0], 1), (LARGE, 1)]),
    *((case, 16, False) for case in (STANDARD[1], STANDARD[2], FURTHER[0])),
    *((case, 1, False) for case in (STANDARD[5], STANDARD[6], FURTHER[7])),
]
# A call on a GPU is so short that a round has this many.
_CALLS_PER_ROUND = 4


def create_tensors(case, batch_size, device):
    """Return the logits and the images of ``case``, each of shape (batch, channels, *pixels)."""
    arrays = case.logits(), case.image().reshape(*case.shape, -1)
    return [
        torch.stack([torch.from_numpy(x).to(device).movedim(-1, 0)] * batch_size) for x in arrays
    ]


def run_forward(layer, logits, images):
    with torch.no_grad():
        return layer(logits, images)


def run_forward_backward(layer, logits, images, seed):
    """Return the gradient of the logits, after computing those of the trainable offsets too."""
    logits = logits.detach().requires_grad_()
    offsets = [offset for offset in layer.parameters() if offset.requires_grad]
    return torch.autograd.grad(layer(logits, images), [logits, *offsets], seed)[0]


def run_synchronized(function):
    result = function()
    torch.cuda.synchronize()
    return result


def measure_gpu_milliseconds(functions, rounds, batch_size):
    """Return the best milliseconds an image of each function, and its result."""
    functions = [partial(run_synchronized, function) for function in functions]
    seconds, results = measure_best_times(functions, 1 + _CALLS_PER_ROUND * rounds)
    return [1000 * time / batch_size for time in seconds], results


def describe_job(case, batch_size, is_estimated):
    return replace(case, settings="estimated") if is_estimated else case, batch_size


@benchmark
def time_gpu(rounds):
    """Check the torch and Triton back ends against Numba on a CUDA device, and time them."""
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    print_header("Case", "Batch", "Triton ms", "Torch ms", "Marginals within", "Repeats identical")
    for case, batch_size, is_estimated in GPU_JOBS:
        logits, images = create_tensors(case, batch_size, "cuda")
        parameters = None if is_estimated else build_parameters(case.settings)
        options = {"parameters": parameters, "spacing": (1,) * len(case.shape)}
        refine_first = partial(
            fw.refine, images[0], logits=logits[0], channel_axis=0, label_axis=0, **options
        )
        refine = refine_first
        if batch_size > 1:
            refine = partial(
                fw.refine,
                images,
                logits=logits,
                batch_axis=0,
                channel_axis=1,
                label_axis=1,
                **options,
            )
        functions = [partial(refine, backend=name) for name in ("triton", "torch")]
        times, (result, _) = measure_gpu_milliseconds(functions, rounds, batch_size)
        error = (result.marginals - refine_first(backend="numba").marginals).abs().max()
        repeats = all(torch.equal(functions[0]().marginals, result.marginals) for _ in range(20))
        cells = *(f"{time:.2f}" for time in times), f"{error:.0e}", "yes" if repeats else "no"
        print_row(*describe_job(case, batch_size, is_estimated), *cells)

    print_header(
        "Layer",
        "Batch",
        "Forward ms",
        "With backward",
        "With parameter gradients",
        "Gradient within",
    )
    for case, batch_size, is_estimated in GPU_JOBS[:4]:
        logits, images = create_tensors(case, batch_size, "cuda")
        create_layer = partial(
            DenseCRFLayer, case.n_labels, None if is_estimated else build_parameters(case.settings)
        )
        trainable, seed = create_layer(backend="triton").cuda(), torch.randn_like(logits)
        frozen, reference = (
            create_layer(backend=name).requires_grad_(False) for name in ("triton", "numba")
        )
        functions = [
            partial(run_forward_backward, layer, logits, images, seed)
            for layer in (frozen, trainable)
        ]
        functions.insert(0, partial(run_forward, trainable, logits, images))
        (forward, *both), results = measure_gpu_milliseconds(functions, rounds, batch_size)
        expected = run_forward_backward(reference, logits[:1], images[:1], seed[:1])
        error = (results[1][:1] - expected).abs().max() / expected.abs().max()
        cells = f"{forward:.2f}", *(f"{time / forward:.2f}×" for time in both), f"{error:.0e}"
        print_row(*describe_job(case, batch_size, is_estimated), *cells)


@benchmark
def time_cpu_layer(rounds):
    """Time the layer on CPU tensors and one thread, against `refine` and its own forward pass."""
    torch.set_num_threads(1)
    print_header("Case", "`refine` ms", "Forward", "With backward", "With kernel gradients")
    for case in (*STANDARD[:3], FURTHER[0], FURTHER[3]):
        image, logits, parameters = case.image(), case.logits(), build_parameters(case.settings)
        tensors = create_tensors(case, 1, "cpu")
        trainable, fixed_sigmas = (DenseCRFLayer(case.n_labels, parameters) for _ in range(2))
        for name, offset in fixed_sigmas.offsets.items():
            offset.requires_grad_("sigma" not in name)
        seed = torch.randn_like(tensors[0])
        functions = [
            partial(fw.refine, image, logits=logits, parameters=parameters, threads=1),
            partial(run_forward, trainable, *tensors),
            *(
                partial(run_forward_backward, layer, *tensors, seed)
                for layer in (fixed_sigmas, trainable)
            ),
        ]
        (refine, forward, *both), _ = measure_best_times(functions, 1 + rounds)
        ratios = forward / refine, *(time / forward for time in both)
        print_row(case, f"{1000 * refine:.0f}", *(f"{ratio:.2f}×" for ratio in ratios))
