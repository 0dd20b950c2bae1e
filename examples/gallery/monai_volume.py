"""Refine a CT volume inside a MONAI pipeline

A synthetic CT has air, bone, an organ and a lesion, in voxels of 2.5 × 1 × 1 mm. The logits stand
in for those of a network that ran at a quarter of the resolution. A small dictionary transform
calls `refine` with the spacing of the `MetaTensor`, between MONAI's own transforms. Hounsfield
units need no windowing. The script needs `pip install monai`.
"""

# ruff: noqa: E402
import numpy as np
import torch

# MONAI 1.6 needs this TorchScript decorator on import, and torch 2.16 no longer has it.
torch.jit.interface = lambda cls: cls

from monai.data import MetaTensor
from monai.metrics import compute_dice
from monai.transforms import AsDiscreted, Compose, KeepLargestConnectedComponentd, MapTransform

import fieldwise as fw
from fieldwise.plot import plot_refinement


class RefineLogitsd(MapTransform):
    """Replace channel-first logits with refined probabilities at the resolution of the image."""

    def __call__(self, data):
        data, image = dict(data), data["image"]
        for key in self.key_iterator(data):
            result = fw.refine(
                image.as_tensor(),
                logits=data[key],
                channel_axis=0,
                label_axis=0,
                spacing=image.pixdim.tolist(),
            )
            data[key] = MetaTensor(result.marginals, affine=image.affine)
        return data


rng, spacing, shape = np.random.default_rng(0), (2.5, 1, 1), (32, 128, 128)
z, y, x = (axis * step for axis, step in zip(np.indices(shape), spacing, strict=True))
radius, angle = np.hypot(y - 64, x - 64), np.arctan2(y - 64, x - 64)
truth = (np.hypot(radius, z - 40) < 32 + 5 * np.sin(5 * angle)).astype(int)
truth[np.hypot(np.hypot(y - 58, x - 70), z - 40) < 10] = 2
hounsfield = np.select([radius > 58, radius > 53], [-1000, 900], np.array([-20, 110, 50])[truth])
hounsfield = (hounsfield + rng.normal(0, 12, shape)).astype(np.float32)

one_hot = torch.nn.functional.one_hot(torch.from_numpy(truth)).movedim(-1, 0).float()
logits = 5 * torch.nn.functional.avg_pool3d(one_hot.roll((2, -2), dims=(2, 3)), 4)
logits += torch.from_numpy(rng.normal(0, 0.5, logits.shape)).float()

image = MetaTensor(hounsfield[None], affine=torch.diag(torch.tensor([*spacing, 1])))
postprocess = Compose(
    [
        RefineLogitsd("pred"),
        AsDiscreted("pred", argmax=True),
        KeepLargestConnectedComponentd("pred", applied_labels=[1]),
    ]
)
after = postprocess({"image": image, "pred": logits})["pred"].as_tensor().long()
before = torch.nn.functional.interpolate(logits[None], shape, mode="trilinear").argmax(1)

for name, labels in [("Before", before), ("After", after)]:
    predicted = torch.nn.functional.one_hot(labels, 3).movedim(-1, 1)
    organ, lesion = compute_dice(predicted, one_hot[None], include_background=False)[0]
    print(f"{name}: Dice {organ:.3f} on the organ, {lesion:.3f} on the lesion")

slices = hounsfield[16].clip(-100, 200), before[0, 16].numpy(), after[0, 16].numpy()
plot_refinement(*slices).savefig("monai_volume.png")
