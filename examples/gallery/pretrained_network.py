"""Sharpen the output of a pretrained network

DINOv2 describes each 14 × 14 patch of a photo with a feature vector. A few marked points give one
prototype for each class, and the similarity to the prototypes gives coarse logits. `refine`
upsamples them and moves their boundaries onto the edges of the photo, with no parameters. The
script needs `pip install torch transformers`, and downloads 88 MB of weights from Hugging Face on
its first run.
"""

import torch
from skimage import data
from torch.nn.functional import interpolate, normalize
from transformers import AutoModel

import fieldwise as fw
from fieldwise.plot import plot_refinement

# (row, column) of points on the table, the saucer, the cup, the coffee and the spoon.
POINTS = [
    [(30, 60), (60, 540), (360, 550), (370, 30)],
    [(250, 110), (350, 240), (200, 455), (310, 420)],
    [(40, 290), (110, 185), (235, 300), (110, 400)],
    [(145, 290)],
    [(285, 355)],
]

photo = data.coffee()
network = AutoModel.from_pretrained("facebook/dinov2-small")
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
pixels = ((torch.from_numpy(photo) / 255 - mean) / deviation).movedim(-1, 0)[None]
with torch.inference_mode():
    tokens = network(interpolate(pixels, (280, 420), mode="area")).last_hidden_state
# The first token describes the whole image. Each of the others covers 20 × 20 pixels of the photo.
features = normalize(tokens[0, 1:].view(20, 30, -1), dim=-1)
prototypes = [sum(features[row // 20, column // 20] for row, column in points) for points in POINTS]
logits = 10 * normalize(torch.stack(prototypes)) @ features.flatten(0, 1).T
logits = logits.view(-1, 20, 30)

after = fw.refine(photo, logits=logits, label_axis=0).labels
before = interpolate(logits[None], photo.shape[:2], mode="bilinear")[0].argmax(0)
print(f"{(after != before).float().mean():.1%} of the pixels changed label.")
plot_refinement(photo, before.numpy(), after.numpy()).savefig("pretrained_network.png")
