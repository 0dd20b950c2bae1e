"""The shortcuts of dense inference against the general iteration: worst-case time, and error."""

from functools import partial
from unittest import mock

import numpy as np
from scipy import special

import fieldwise as fw
from benchmarks.dense.cases import Case, build_parameters
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.backends.numba.backend import NumbaBackend

_N_PRESENT_LABELS, _ABSENT_GAP = 5, 10


def run_with_shortcuts(image, logits, parameters):
    return fw.refine(image, logits=logits, parameters=parameters, threads=1).marginals


def run_without_shortcuts(*arguments):
    with mock.patch.multiple(
        NumbaBackend,
        list_merged_widths=lambda *_: [],
        create_fast_stepper=Backend.create_fast_stepper,
    ):
        return run_with_shortcuts(*arguments)


def generate_adverse_scores(n_labels):
    """Yield the title and the logits of scores on which a shortcut is tried and gains nothing."""
    rng, case = np.random.default_rng(0), Case("astronaut", (375, 500), _N_PRESENT_LABELS, "")
    noise = rng.standard_normal((*case.shape, n_labels), np.float32) / 2
    yield "Noise", noise
    if n_labels <= _N_PRESENT_LABELS:
        return
    # In the others, most labels are improbable except on patches that a sample of pixels misses.
    confident = noise - _ABSENT_GAP
    confident[..., :_N_PRESENT_LABELS] = special.log_softmax(2 * case.logits(), axis=-1)
    logits = confident.copy()
    for label in range(_N_PRESENT_LABELS, n_labels):
        top, left = rng.integers(370, size=2)
        logits[top : top + 3, left : left + 3, label] = 2
    yield "A tiny object of each label", logits
    logits = confident.copy()
    logits[100:108, 200:208] = -2
    logits[100:108, 200:208, :_N_PRESENT_LABELS] = 0
    yield "A patch on which all labels nearly tie", logits


@benchmark
def time_adverse_scores(rounds):
    """The cost of trying the shortcuts on scores that are built to defeat them."""
    print_header("Scores", "Labels", "General ms", "With shortcuts", "Marginals within")
    image, parameters = Case("astronaut", (375, 500), 0, "").image(), build_parameters("default")
    for n_labels in (2, 21, 40, 150):
        for title, logits in generate_adverse_scores(n_labels):
            functions = [run_without_shortcuts, run_with_shortcuts]
            calls = [partial(function, image, logits, parameters) for function in functions]
            (general, fast), (expected, actual) = measure_best_times(calls, rounds)
            cells = f"{1000 * general:.0f}", f"{fast / general:.2f}×"
            print_row(title, n_labels, *cells, f"{np.abs(actual - expected).max():.0e}")
