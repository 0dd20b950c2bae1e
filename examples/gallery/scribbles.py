"""Segment a photo from scribbles

A few strokes mark the saucer and cup, the coffee and the table. Every other pixel has the `ignore`
value. `refine` spreads each label over the pixels of similar color, and stops at edges.
"""

import itertools

import numpy as np
from scipy import ndimage
from skimage import data, draw

import fieldwise as fw
from fieldwise.plot import plot_refinement

UNKNOWN = -1
# For each label, polylines of (row, column) points.
STROKES = {
    0: [
        [(380, 20), (200, 20), (40, 40), (10, 150)],
        [(10, 420), (30, 560), (200, 560), (380, 560), (385, 440)],
        [(60, 440), (110, 490), (280, 510)],
        [(120, 70), (60, 130)],
        [(310, 70), (380, 130)],
    ],
    1: [
        [(130, 130), (210, 95), (300, 130), (365, 250), (350, 380), (220, 460), (120, 425)],
        [(90, 180), (40, 230), (28, 290), (45, 360), (110, 400), (200, 370), (240, 290)],
        [(150, 190), (215, 230), (290, 220), (300, 340)],
    ],
    2: [[(140, 225), (120, 290), (140, 350), (170, 290), (140, 225)]],
}

image = data.coffee()
scribbles = np.full(image.shape[:2], UNKNOWN)
for label, polylines in STROKES.items():
    for points in polylines:
        for start, end in itertools.pairwise(points):
            scribbles[draw.line(*start, *end)] = label
scribbles = ndimage.grey_dilation(scribbles, 7)

result = fw.refine(image, labels=scribbles, ignore=UNKNOWN)

print(f"{np.mean(scribbles != UNKNOWN):.0%} of the pixels were labeled")
plot_refinement(image, scribbles, result.labels, background=None).savefig("scribbles.png")
