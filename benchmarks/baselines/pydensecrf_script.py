"""A minimal pydensecrf script for one image: ``IMAGE LOGITS OUTPUT``. Logits have labels first."""

import sys

import numpy as np
import pydensecrf.densecrf as dcrf
from PIL import Image

image, logits = np.array(Image.open(sys.argv[1])), np.load(sys.argv[2])
n_labels, height, width = logits.shape
crf = dcrf.DenseCRF2D(width, height, n_labels)
crf.setUnaryEnergy(-logits.reshape(n_labels, -1))
crf.addPairwiseGaussian(sxy=3, compat=3)
crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
labels = np.argmax(crf.inference(5), axis=0).reshape(height, width)
Image.fromarray(labels.astype(np.uint8)).save(sys.argv[3])
