"""A typical pydensecrf script. Arguments: ``PACKAGE START_METHOD IMAGES LOGITS OUTPUT``."""

import importlib
import multiprocessing
import sys
from pathlib import Path

import numpy as np
from PIL import Image

package, start_method, images, scores, output = sys.argv[1:]
dcrf = importlib.import_module(f"{package}.densecrf")


def refine_image(path):
    image, logits = np.array(Image.open(path)), np.load(Path(scores, f"{path.stem}.npy"))
    n_labels, height, width = logits.shape
    crf = dcrf.DenseCRF2D(width, height, n_labels)
    crf.setUnaryEnergy(-logits.reshape(n_labels, -1))
    crf.addPairwiseGaussian(sxy=3, compat=3)
    crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
    labels = np.argmax(crf.inference(5), axis=0).reshape(height, width)
    Image.fromarray(labels.astype(np.uint8)).save(Path(output, f"{path.stem}.png"))


if __name__ == "__main__":
    Path(output).mkdir(exist_ok=True)
    with multiprocessing.get_context(start_method).Pool(2) as pool:
        pool.map(refine_image, sorted(Path(images).iterdir()))
