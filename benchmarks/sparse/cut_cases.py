"""Potts energies for the graph-cut benchmarks, from generated data and scikit-image's photos."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, spatial, special
from skimage import data

import fieldwise as fw


@dataclass(frozen=True)
class PottsEnergy:
    """A grid with an array of weights for each direction, or a graph with one for its edges."""

    unary: np.ndarray
    weights: list
    connectivity: int = 1
    edges: np.ndarray | None = None

    def build_model(self):
        if self.edges is not None:
            return fw.GraphModel(self.unary, self.edges, fw.Potts(1), self.weights[0])
        return fw.GridModel(self.unary, fw.Potts(1), self.weights, connectivity=self.connectivity)

    def round_costs(self):
        """Return the energy in int32 hundredths."""
        unary, *weights = (np.rint(100 * x).astype(np.int32) for x in (self.unary, *self.weights))
        return replace(self, unary=unary, weights=weights)

    def get_flat_arrays(self):
        """Return unary costs ``(n_nodes, n_labels)``, edges ``(n_edges, 2)`` and their weights."""
        weights = np.concatenate([direction.ravel() for direction in self.weights])
        return self.unary.reshape(-1, self.unary.shape[-1]), self.build_model().edges, weights


def _create_contrast_energy(image, unary, weight, connectivity=1, channel_axis=-1):
    contrast = fw.contrast_weights(image, connectivity=connectivity, channel_axis=channel_axis)
    return PottsEnergy(unary, [weight * (0.01 + values) for values in contrast], connectivity)


def create_grabcut(name, weight, connectivity=1):
    """Return a first GrabCut step: color histograms of the center and of the border of a photo."""
    image = getattr(data, name)()
    rows, columns = np.ogrid[-1 : 1 : image.shape[0] * 1j, -1 : 1 : image.shape[1] * 1j]
    is_border, is_center = np.maximum(abs(rows), abs(columns)) > 0.9, np.hypot(rows, columns) < 0.5
    bins, costs = tuple(np.moveaxis(image >> 3, 2, 0)), []
    for region in (is_border, is_center):
        histogram = np.zeros((32, 32, 32))
        np.add.at(histogram, tuple(channel[region] for channel in bins), 1 / region.sum())
        costs.append(-np.log(ndimage.gaussian_filter(histogram, 1)[bins] + 1e-5))
    costs[1][is_border] = 1000
    return _create_contrast_energy(image, np.stack(costs, -1), weight, connectivity)


def create_seeded(name):
    """Return an energy whose only unary costs are two seeds, so augmenting paths are long."""
    image = getattr(data, name)()
    unary, (row, column) = np.zeros((*image.shape[:2], 2)), np.array(image.shape[:2]) // 2
    unary[:3, :, 1] = unary[row - 20 : row + 20, column - 20 : column + 20, 0] = 1000
    return _create_contrast_energy(image, unary, 10)


def create_blobs(shape, n_labels, weight, connectivity=1):
    """Return noisy scores of smooth random regions, with weights from a noisy image of them."""
    rng = np.random.default_rng(0)
    sigmas = (*[min(shape[0] / 16, 15)] * len(shape), 0)
    fields = ndimage.gaussian_filter(rng.normal(size=(*shape, n_labels)), sigmas)
    truth = fields.argmax(-1)
    logits = rng.normal(2.0 * (truth[..., None] == range(n_labels)), 1.5)
    image = truth + rng.normal(0, 0.3, shape)
    unary = -special.log_softmax(logits, axis=-1)
    return _create_contrast_energy(image, unary, weight, connectivity, channel_axis=None)


def create_mesh(n_faces, n_labels, weight):
    """Return the faces of a triangulated sphere, with noisy scores for directions."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n_faces // 2 + 2 + n_labels, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    hull = spatial.ConvexHull(points[n_labels:])
    centers = hull.points[hull.simplices].mean(axis=1)
    edges = np.stack([np.arange(len(centers)).repeat(3), hull.neighbors.ravel()], axis=1)
    edges = edges[edges[:, 0] < edges[:, 1]].astype(np.int32)
    unary = -special.log_softmax(rng.normal(6 * centers @ points[:n_labels].T), axis=1)
    return PottsEnergy(unary, [weight * rng.uniform(0.3, 1, len(edges))], edges=edges)


def create_neighbor_graph(n_nodes, n_labels, weight):
    """Return random points in a square, each joined to its 5 nearest neighbors."""
    rng = np.random.default_rng(0)
    points, centers = rng.random((n_nodes, 2)), rng.random((n_labels, 2))
    neighbors = spatial.KDTree(points).query(points, 6)[1]
    edges = np.stack([neighbors[:, 0].repeat(5), neighbors[:, 1:].ravel()], axis=1)
    edges = np.unique(np.sort(edges, axis=1), axis=0).astype(np.int32)
    unary = 10 * spatial.distance.cdist(points, centers) + 4 * rng.random((n_nodes, n_labels))
    return PottsEnergy(unary, [weight * rng.uniform(0.5, 1, len(edges))], edges=edges)


def create_random_graph(n_nodes):
    """Return a binary energy on 3 random edges for each node."""
    rng = np.random.default_rng(0)
    edges = rng.integers(0, n_nodes, (3 * n_nodes, 2), np.int32)
    edges = edges[edges[:, 0] != edges[:, 1]]
    return PottsEnergy(rng.random((n_nodes, 2)), [0.2 * rng.random(len(edges))], edges=edges)
