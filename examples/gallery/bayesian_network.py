"""Query a Bayesian network with evidence

A sprinkler and rain both wet the grass. Clouds make rain more probable, and the sprinkler less so.
Each conditional probability table becomes a factor whose costs are its negative logarithms.
`compute_marginals` gives the exact posteriors and the probability of the evidence, and `minimize`
the most probable explanation. Wet grass raises the probability of both causes. If the sprinkler is
also seen to be on, the probability of rain falls again.
"""

import matplotlib.pyplot as plt
import numpy as np

import fieldwise as fw

NAMES = ["cloudy", "sprinkler", "rain", "wet grass"]
CLOUDY, SPRINKLER, RAIN, WET_GRASS = range(4)

# For each scope (*parents, child): the probability that the child is true, given its parents.
conditionals = {
    (CLOUDY,): 0.5,
    (CLOUDY, SPRINKLER): [0.5, 0.1],
    (CLOUDY, RAIN): [0.2, 0.8],
    (SPRINKLER, RAIN, WET_GRASS): [[0.01, 0.9], [0.9, 0.99]],
}
factors = [
    (scope, -np.log(np.stack([1 - np.array(probability), probability], axis=-1)))
    for scope, probability in conditionals.items()
]
network = fw.FactorGraph([2] * len(NAMES), factors)

queries = {
    "no evidence": {},
    "wet grass": {WET_GRASS: 1},
    "wet grass, sprinkler on": {WET_GRASS: 1, SPRINKLER: 1},
}
figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
for index, (title, evidence) in enumerate(queries.items()):
    model = network.given(evidence)
    posterior, explanation = fw.compute_marginals(model), fw.minimize(model)
    true_names = [name for name, label in zip(NAMES, explanation.labels, strict=True) if label]
    print(f"Given {title}, the most probable explanation is {true_names}.")
    legend = f"{title} (probability {np.exp(posterior.log_z):.2f})"
    positions = np.arange(len(NAMES)) + 0.27 * (index - 1)
    axes.bar(positions, posterior.marginals[:, 1], width=0.27, label=legend)

axes.set_xticks(range(len(NAMES)), NAMES)
axes.set_ylabel("Posterior probability")
figure.legend(loc="outside upper center", ncols=2)
figure.savefig("bayesian_network.png")
