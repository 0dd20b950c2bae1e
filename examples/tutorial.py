# %% [markdown]
# # From reparameterization to TRW-S to mean field
#
# Run `python examples/tutorial.py`, or open this file as a notebook in VS Code or Jupytext. It
# needs the `demo` extra, and draws three figures into the directory `tutorial-figures`.

# %%
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

import fieldwise as fw
from fieldwise import theory
from fieldwise.plot import new_figure

output_directory = Path("tutorial-figures")
output_directory.mkdir(exist_ok=True)
rng = np.random.default_rng(0)

# %% [markdown]
# ## 1. One energy, many parameters
#
# An energy is an inner product, E(y) = ⟨θ, φ(y)⟩, where θ holds all costs and φ marks those that y
# selects. θ is not unique: a *message* moves costs from an edge into one of its nodes, and no
# energy changes.

# %%
chain = fw.GraphModel(rng.integers(0, 6, (4, 3)), [[0, 1], [1, 2], [2, 3]], fw.Potts(2))
reparameterized = theory.reparameterize(chain, rng.integers(-3, 4, (3, 2, 3)))
labels = [0, 2, 2, 1]
for model in (chain, reparameterized):
    print("Energy:", theory.theta(model) @ theory.phi(model, labels))

# %% [markdown]
# Min-sum messages lead to the *normal form*, in which every further message is constant. On
# a tree each node's own costs are then its min-marginals, up to a constant: the best labeling can
# be read off node by node.

# %%
normal, minima = theory.normal_form(reparameterized), theory.min_marginals(chain)
print("In normal form before:", theory.is_normal_form(reparameterized))
print("In normal form after:", theory.is_normal_form(normal))
print("Best labels:", minima.labels, "at energy", minima.minimum)

forms = {"As given": chain, "After random messages": reparameterized, "Normal form": normal}
panels = {title: theory.theta(model)[1:13].reshape(4, 3) for title, model in forms.items()}
figure = new_figure(13, 3)
for axes, (title, costs) in zip(
    figure.subplots(1, 4), [*panels.items(), ("Min-marginals", minima.nodes)], strict=True
):
    excess = costs - costs.min(axis=1, keepdims=True)
    axes.imshow(excess.T, vmin=0, vmax=12, cmap="Blues")
    for (node, label), cost in np.ndenumerate(excess):
        axes.text(node, label, f"{cost:.0f}", ha="center", va="center")
    axes.set(title=title, xlabel="Node", ylabel="Label", xticks=range(4), yticks=range(3))
figure.suptitle("Each node's costs above its cheapest")
figure.savefig(output_directory / "reparameterization.png")

# %% [markdown]
# ## 2. Loops: a bound from trees
#
# Split the energy among trees that cover the graph. Each tree is easy, and the weighted sum Φ_ρ of
# their minima is a lower bound. TRW-S raises it by making the trees agree: it replaces the
# min-marginals of one shared node or edge by their average, repeatedly.

# %%
couplings = rng.normal(size=(3, 4)), rng.normal(size=(4, 3))
grid = fw.GridModel(rng.normal(size=(4, 4, 2)) / 4, fw.Potts(2), couplings)
covers = {
    "Monotonic chains": theory.TreeCover.monotonic_chains(grid),
    "Spanning trees": theory.TreeCover.spanning_trees(grid),
    "A tree for each edge": theory.TreeCover(grid, [[edge] for edge in range(len(grid.edges))]),
}
split = theory.Split(covers["Spanning trees"])
averaged = split.averaged([("node", 3), ("edge", 0), ("node", 12)])
print(f"Φ_ρ: {split.bound:.4f}, after 3 steps {averaged.bound:.4f}")

# %% [markdown]
# The bound stops rising at *weak tree agreement*. With two labels, that is the optimum of the LP
# relaxation, whatever the cover. With more it may not be: the second model stalls at 0, below its
# LP optimum of 1/3 and its minimum of 1.

# %%
energies = np.array([grid.energy(np.reshape(y, (4, 4))) for y in np.ndindex((2,) * 16)])
runs = {name: fw.trws(grid, cover=cover, max_iter=500, tol=1e-9) for name, cover in covers.items()}
for name, run in runs.items():
    print(f"{name}: bound {run.lower_bound:.4f}, agreement {theory.weak_tree_agreement(run)}")

same, irregular = 1 - np.eye(3), np.array([[0, 0, 1], [1, 1, 0], [1, 1, 0]])
tables = [same, same, same, np.roll(same, 1, axis=1), irregular]
four_node_model = fw.GraphModel(np.zeros((4, 3)), [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3]], tables)
stalled = fw.trws(four_node_model)
relaxed = fw.lp_bound(four_node_model).lower_bound
print(f"Four nodes: bound {stalled.lower_bound:g}, LP {relaxed:.4f}, energy {stalled.energy:g}")
print("Agreement:", theory.weak_tree_agreement(stalled))

figure = new_figure(6, 4)
axes = figure.subplots()
for name, run in runs.items():
    axes.plot(np.arange(run.n_iter) + 1, run.history.lower_bound, ".-", label=name)
axes.axhline(energies.min(), color="black", label="Minimum")
axes.axhline(fw.lp_bound(grid).lower_bound, color="black", linestyle=":", label="LP optimum")
axes.set(
    title="Every cover converges to the LP optimum", xlabel="Iteration", ylabel="Φ_ρ", xscale="log"
)
axes.legend()
figure.savefig(output_directory / "trws.png")

# %% [markdown]
# ## 3. Probabilities: mean field
#
# Let p(y) = exp(−E(y)) / Z. For any q, H(q) − E_q[E] = log Z − KL(q ‖ p), so it bounds log Z from
# below. Mean field takes a product for q, and improves one node at a time. Trees with soft minima
# bound log Z from above. Belief propagation bounds nothing, but is often the closest.

# %%
log_z, bracket = logsumexp(-energies), fw.log_partition(grid)
naive, bethe = fw.mean_field(grid), fw.belief_propagation(grid)
print(f"{bracket.lower:.3f} <= log Z = {log_z:.3f} <= {bracket.upper:.3f}; Bethe {bethe.log_z:.3f}")

# %% [markdown]
# One node at a time matters. Take two strongly coupled variables that prefer different labels.
# Updated together, each copies the other and they oscillate. A dense CRF must update all its
# variables at once, so it has two rules that keep the step from overshooting.

# %%
unary, positions = np.array([[0, 1], [0, -2]]), np.array([[0], [0.5]])
crf = fw.DenseCRF(unary, [fw.Gaussian(positions, compatibility=5, normalization="none")])
pair = fw.GraphModel(unary, [[0, 1]], fw.Potts(5 * np.exp(-(0.5**2) / 2)))
steps = range(13)
paths = {
    f"Together, {rule}": [
        fw.mean_field(crf, update=rule, filter="exact", max_iter=n) for n in steps
    ]
    for rule in ("parallel", "cccp", "concave")
}
paths["One at a time"] = [fw.mean_field(pair, max_iter=n, tol=0) for n in steps]

figure = new_figure(11, 4)
left, right = figure.subplots(1, 2)
left.plot(naive.bounds[:13], ".-", label="Mean field")
left.plot(steps[1:], bracket.history[:12, 1], ".-", label="Tree-reweighted")
left.axhline(log_z, color="black", label="log Z")
left.axhline(bethe.log_z, color="black", linestyle=":", label="Bethe")
left.set(title="Bracketing log Z", xlabel="Iteration")
for name, path in paths.items():
    right.plot([result.marginals[0, 1] for result in path], ".-", label=name)
right.set(title="Two variables", xlabel="Iteration", ylabel="q₁(1)")
left.legend(loc="lower right")
right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
figure.savefig(output_directory / "mean-field.png")
print("The figures are in", output_directory.resolve())
