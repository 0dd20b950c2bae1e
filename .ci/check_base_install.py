"""Run ``fieldwise refine`` on generated files in the current directory, and check the labels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
rows, columns = np.indices((96, 128))
truth = np.hypot(rows - 45, columns - 60) < 30
Image.fromarray(np.where(truth[..., None], [200, 60, 40], [30, 90, 160]).astype(np.uint8)).save(
    "image.png"
)
logits = 2 * np.eye(2)[truth.astype(int)] + rng.normal(size=(96, 128, 2))
np.save("logits.npy", logits)

command = Path(sys.executable).with_name("fieldwise")
subprocess.run(
    [command, "refine", "image.png", "--logits", "logits.npy", "-o", "out.png"], check=True
)

before = np.mean(logits.argmax(axis=-1) == truth)
after = np.mean(np.asarray(Image.open("out.png")) == truth)
print(f"Python {sys.version.split()[0]}: pixel accuracy {before:.3f} -> {after:.3f}")
assert after > 0.99 > before
