"""Agreement of the drop-in with pydensecrf2 on the examples of Krähenbühl and Koltun's code."""

import numpy as np
import pydensecrf.densecrf as pydensecrf
from PIL import Image
from pydensecrf import utils

from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.compat.pydensecrf import densecrf as drop_in

NORMALIZATIONS = ("None", "Before", "After", "Symmetric")


def load_example(directory, number):
    """Return a photo and its energies, cropped so that 4 divides the width. Black is unknown."""
    image, annotation = (
        np.array(Image.open(directory / f"{name}{number}.png").convert("RGB"))
        for name in ("im", "anno")
    )
    width = image.shape[1] // 4 * 4
    colors, labels = np.unique(annotation[:, :width] @ [2**16, 2**8, 1], return_inverse=True)
    has_unknown = bool(colors[0] == 0)
    return image[:, :width].copy(), utils.unary_from_labels(
        labels, len(colors) - has_unknown, 0.7, has_unknown
    )


def run_inference(library, image, energies, normalization, form, n_features):
    """Return the marginals after five iterations, at once and by steps, and their KL value."""
    n_labels = len(energies)
    distances = np.abs(np.subtract.outer(*[np.arange(n_labels, dtype=np.float32)] * 2))
    shape = [1, -np.linspace(1, 0.5, n_labels, dtype=np.float32), np.minimum(distances, 2) / 2][
        form
    ]
    # Unnormalized sums run over thousands of pixels.
    smoothness_weight, appearance_weight = (3, 10) if normalization else (0.1, 0.002)
    crf = library.DenseCRF2D(image.shape[1], image.shape[0], n_labels)
    crf.setUnaryEnergy(energies)
    crf.addPairwiseGaussian(3, smoothness_weight * shape, normalization=normalization)
    if n_features == 5:
        crf.addPairwiseBilateral(
            80, 13, image, appearance_weight * shape, normalization=normalization
        )
    else:
        channels = np.dstack([image, image[::-1]])[..., : n_features - 2]
        features = utils.create_pairwise_bilateral((80, 80), 13, channels, chdim=2)
        crf.addPairwiseEnergy(features, appearance_weight * shape, normalization=normalization)
    stepped, *temporaries = crf.startInference()
    for _ in range(5):
        crf.stepInference(stepped, *temporaries)
    return np.array([crf.inference(5), stepped]), crf.klDivergence(stepped)


@benchmark
def measure_agreement(data):
    """The worst differences over three photos, each with its own form of compat and features."""
    print_header("Normalization", "Marginals within", "Over 1e-4", "Same labels", "KL, relative")
    examples = [load_example(data / "densecrf-examples", number) for number in (1, 2, 3)]
    for normalization, name in enumerate(NORMALIZATIONS):
        rows = []
        for inputs, *choices in zip(examples, range(3), (5, 7, 3), strict=True):
            (q, kl), (peer_q, peer_kl) = (
                run_inference(library, *inputs, normalization, *choices)
                for library in (drop_in, pydensecrf)
            )
            differences, changed = np.abs(q - peer_q).max(axis=1), q.argmax(1) != peer_q.argmax(1)
            rows.append(
                [
                    differences.max(),
                    np.mean(differences > 1e-4),
                    changed.mean(),
                    abs(kl / peer_kl - 1),
                ]
            )
        difference, exceeding, changed, kl = np.max(rows, axis=0)
        print_row(name, f"{difference:.0e}", f"{exceeding:.3%}", f"{1 - changed:.3%}", f"{kl:.0e}")
