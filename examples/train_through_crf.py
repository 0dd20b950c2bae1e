"""Train a small network through a dense CRF, on generated images of discs.

The network predicts at a stride of 4, so it cannot locate an edge to the pixel; the CRF can.
"""

import torch
from torch import nn

from fieldwise.torch import DenseCRFLayer

SIZE = 48


def create_discs(count):
    """Return images of red discs on a blue background, and their masks."""
    y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    center_y, center_x, radius = (torch.rand(3, count, 1, 1) + 0.5) * SIZE / 2
    inside = torch.hypot(y - center_y, x - center_x) < radius / 2
    red, blue = torch.eye(3)[[0, 2], None, :, None, None] / 2 + torch.rand(2, count, 3, 1, 1) / 3
    images = torch.where(inside[:, None], red, blue)
    return images + 0.01 * torch.randn_like(images), inside.long()


def main(n_steps=60):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.AvgPool2d(4),
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 2, 1),
    )
    crf = DenseCRFLayer(n_labels=2)
    optimizer = torch.optim.Adam([*network.parameters(), *crf.parameters()], lr=0.02)
    for _ in range(n_steps):
        images, truth = create_discs(4)
        loss = nn.functional.nll_loss(crf(network(images), images), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    images, truth = create_discs(16)
    with torch.no_grad():
        logits = network(images)
        outputs = nn.functional.interpolate(logits, SIZE, mode="bilinear"), crf(logits, images)
        errors = [(output.argmax(1) != truth).float().mean().item() for output in outputs]
    print(f"Wrong pixels: {errors[0]:.2%} from the network, {errors[1]:.2%} after the CRF.")
    return errors


if __name__ == "__main__":
    main()
