"""``refine`` and the drop-in against pydensecrf2, from arrays to marginals and labels."""

from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np
import pydensecrf.densecrf as pydensecrf

import fieldwise as fw
from benchmarks.dense.cases import FURTHER, SETTINGS, STANDARD, Case, build_parameters
from benchmarks.dense.network_scores import SET_NAMES, load_network_scores
from benchmarks.measure import measure_best_times, measure_peak_megabytes
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.compat.pydensecrf import densecrf as drop_in
from fieldwise.dense.backends.numba.backend import position_lattices
from fieldwise.dense.backends.numba.features import get_grid_order

ITERATION_COUNTS = {"README": 5, "DeepLab": 10, "default": 5}
KERNEL_TITLES = {"default": "(2, 2), (30, 5, 3)"}
COLUMNS = "pydensecrf ms", "1 thread", "2 threads", "Drop-in", "Same labels", "Marginals within"


def run_refine(image, logits, parameters, threads=1):
    result = fw.refine(image, logits=logits, parameters=parameters, threads=threads)
    return result.marginals, result.labels


def prepare_script_inputs(image, logits, kernels, n_iter=5):
    """Return the arguments of ``run_script``. Preparing them is not timed."""
    energies = np.ascontiguousarray(-logits.reshape(-1, logits.shape[-1]).T)
    if logits.ndim == 3:
        return image, energies, SETTINGS[kernels], None, n_iter
    (sigma, _), (sigma_space, sigma_color, _) = SETTINGS[kernels]
    positions = np.indices(image.shape, np.float32).reshape(3, -1)[::-1]
    colors = image.reshape(1, -1) / sigma_color
    features = positions / sigma, np.vstack([positions / sigma_space, colors])
    return image, energies, SETTINGS[kernels], features, n_iter


def run_script(image, energies, kernels, features, n_iter, library=pydensecrf, **options):
    """Run the usual pydensecrf script on ``library``."""
    smoothness, appearance = kernels
    if features is None:
        crf = library.DenseCRF2D(image.shape[1], image.shape[0], len(energies), **options)
        crf.addPairwiseGaussian(*smoothness)
        crf.addPairwiseBilateral(*appearance[:2], image, appearance[2])
    else:
        crf = library.DenseCRF(image.size, len(energies), **options)
        crf.addPairwiseEnergy(features[0], smoothness[-1])
        crf.addPairwiseEnergy(features[1], appearance[-1])
    crf.setUnaryEnergy(energies)
    marginals = crf.inference(n_iter)
    return np.asarray(marginals).T, np.argmax(marginals, axis=0)


def run_without_caches(function):
    """Call ``function`` as if no earlier image had had the same shape."""
    position_lattices.clear()
    get_grid_order.cache_clear()
    return function()


def compare_case(title, image, logits, kernels, n_iter, rounds):
    """Print the row of one case, and return its speed-ups."""
    # pydensecrf pads the points to a multiple of 4 with phantom ones, which change its answer.
    if logits[..., 0].size % 4:
        image, logits = (array[:, : array.shape[1] // 4 * 4].copy() for array in (image, logits))
    parameters = replace(build_parameters(kernels), max_iter=n_iter)
    script = partial(run_script, *prepare_script_inputs(image, logits, kernels, n_iter))
    calls = [
        *(partial(run_refine, image, logits, parameters, threads) for threads in (1, 2)),
        partial(script, library=drop_in, threads=1),
    ]
    calls = [partial(run_without_caches, call) for call in calls]
    times, (expected, *results) = measure_best_times([script, *calls], 1)
    same_labels = min(np.mean(expected[1] == labels.ravel()) for _, labels in results)
    differences = [np.abs(expected[0] - q.reshape(-1, q.shape[-1])).max() for q, _ in results[1:]]
    del expected, results
    repeated = [partial(discard, call) for call in (script, *calls)]
    times = np.minimum(times, measure_best_times(repeated, rounds - 1)[0])
    ratios = [times[0] / time for time in times[1:]]
    print_row(
        title,
        f"{1000 * times[0]:.0f}",
        *(f"{ratio:.1f}×" for ratio in ratios),
        f"{same_labels:.3%}",
        " / ".join(f"{difference:.0e}" for difference in differences),
    )
    return ratios


def discard(function):
    function()


def print_table(cases, rounds):
    print_header("Case", *COLUMNS)
    ratios = zip(*[compare_case(*case, rounds) for case in cases], strict=True)
    print_row("**Geometric mean**", "", *(f"{geometric_mean(r):.1f}×" for r in ratios), "", "")


def generate_network_cases(data):
    for set_name in SET_NAMES:
        for index, (kernels, n_iter) in enumerate(ITERATION_COUNTS.items()):
            image, logits = load_network_scores(data, set_name, index)
            title = f"{set_name}, {logits.shape[-1]} labels, {KERNEL_TITLES.get(kernels, kernels)}"
            yield title, image, logits, kernels, n_iter


def generate_synthetic_cases(cases):
    return ((case, case.image(), case.logits(), case.settings, 5) for case in cases)


@benchmark
def time_network_scores(data, rounds):
    """Speed-up over pydensecrf2 on confident scores, and agreement with it."""
    print_table(generate_network_cases(data), rounds)


@benchmark
def time_diffuse_scores(rounds):
    """Speed-up over pydensecrf2 on synthetic scores in which every label occurs."""
    print_table(generate_synthetic_cases(STANDARD), rounds)


@benchmark
def time_further_cases(rounds):
    """Speed-up over pydensecrf2 on other photos, sizes and label counts, with synthetic scores."""
    print_table(generate_synthetic_cases(FURTHER), rounds)


@benchmark
def measure_memory():
    """Peak working memory against pydensecrf2."""
    print_header("Case", "pydensecrf MB", "fieldwise MB")
    for case in STANDARD[:4]:
        warm_up = replace(case, shape=(32,) * len(case.shape))
        inputs = [(item.image(), item.logits()) for item in (warm_up, case)]
        parameters = build_parameters(case.settings)
        # Compilation is not working memory, so the kernel cache is filled first.
        run_refine(*inputs[1], parameters)
        script_inputs = (prepare_script_inputs(*arrays, case.settings) for arrays in inputs)
        megabytes = (
            measure_peak_megabytes(run_script, *script_inputs),
            measure_peak_megabytes(run_refine, *((*arrays, parameters) for arrays in inputs)),
        )
        print_row(case, *(f"{value:.0f}" for value in megabytes))


@benchmark
def time_variants(rounds):
    """The cost of other updates, compatibilities and forms of input, on one thread."""
    case = STANDARD[0]
    image, logits, potts = case.image(), case.logits(), build_parameters(case.settings)
    costs = np.minimum(np.abs(np.subtract.outer(*[np.arange(case.n_labels)] * 2)), 2) / 2
    matrices = [replace(term, compatibility=term.compatibility * costs) for term in potts.terms]
    planes = np.ascontiguousarray(np.moveaxis(logits, -1, 0))
    powers = np.exp(logits)
    variants = {
        "Concave update, Potts, float32 logits": {},
        "Parallel update": {"parameters": replace(potts, update="parallel")},
        "CCCP": {"parameters": replace(potts, update="cccp")},
        "Matrix compatibility": {"parameters": replace(potts, terms=matrices)},
        "Probabilities": {"logits": None, "probabilities": powers / powers.sum(-1, keepdims=True)},
        "Hard labels": {"logits": None, "labels": logits.argmax(-1), "n_labels": case.n_labels},
        "Labels first": {"logits": planes},
        "Labels first, float16": {"logits": planes.astype(np.float16)},
        "Labels first, stride 8": {"logits": planes[:, ::8, ::8].copy(), "label_axis": 0},
        "float64": {"logits": logits.astype(float), "image": image.astype(float)},
        "Mask over 90%": {"mask": np.indices(case.shape)[1] >= case.shape[1] // 10},
    }
    defaults = {"image": image, "logits": logits, "parameters": potts, "threads": 1}
    calls = [partial(fw.refine, **defaults | variant) for variant in variants.values()]
    times, _ = measure_best_times([partial(discard, call) for call in calls], 1 + rounds)
    print_header(case, "ms", "Relative")
    for name, time in zip(variants, times, strict=True):
        print_row(name, f"{1000 * time:.1f}", f"{time / times[0]:.2f}")


@benchmark
def measure_scaling(rounds):
    """Time and memory per megapixel as the image grows, on one thread."""
    print_header("Case", "Megapixels", "ms per megapixel", "MB per megapixel")
    parameters = build_parameters("README")
    for shape in ((900, 1344), (1800, 2688), (3600, 5600)):
        warm_up, case = (Case("mosaic", size, 21, "README") for size in ((32, 32), shape))
        inputs = [(item.image(), item.logits(), parameters) for item in (warm_up, case)]
        (time,), _ = measure_best_times([partial(run_refine, *inputs[1])], rounds)
        megapixels = np.prod(shape) / 1e6
        print_row(
            case,
            f"{megapixels:.1f}",
            f"{1000 * time / megapixels:.0f}",
            f"{measure_peak_megabytes(run_refine, *inputs) / megapixels:.0f}",
        )
