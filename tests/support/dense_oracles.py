"""Slow, exact references for dense CRFs, and pydensecrf as an independent lattice.

A model is ``(U, terms)``: U is N × L, and each term is ``(K, mu)`` with K's diagonal included.
"""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp, softmax, xlogy

POWERS = {"none": (0, 0), "symmetric": (0.5, 0.5), "after": (1, 0), "before": (0, 1)}
PEER_NORMALIZATIONS = {
    "none": "NO_NORMALIZATION",
    "symmetric": "NORMALIZE_SYMMETRIC",
    "after": "NORMALIZE_AFTER",
    "before": "NORMALIZE_BEFORE",
}


def compute_gaussian_kernel(features, normalization="none"):
    f = np.asarray(features, float)
    raw = np.exp(-0.5 * ((f[:, None] - f[None]) ** 2).sum(-1))
    degree = raw.sum(1)
    left, right = POWERS[normalization]
    return degree[:, None] ** -left * raw * degree[None] ** -right


def build_cost_matrix(compatibility, n_labels):
    if np.ndim(compatibility) == 2:
        return np.asarray(compatibility)
    weights = np.broadcast_to(compatibility, n_labels)
    return weights.max() - np.diag(weights)


def compute_self_matrices(terms):
    return sum(np.diag(K)[:, None, None] * mu for K, mu in terms)


def compute_free_energy(Q, U, terms, relaxed=False):
    value = xlogy(Q, Q).sum() + (Q * np.where(Q > 0, U, 0)).sum()
    value += 0.5 * sum((Q * (K @ Q @ mu)).sum() for K, mu in terms)
    if not relaxed:
        value -= 0.5 * np.einsum("ia,iab,ib->", Q, compute_self_matrices(terms), Q)
    return value


def enumerate_kl_and_log_z(Q, U, terms):
    n, n_labels = U.shape
    ys = np.array(list(itertools.product(range(n_labels), repeat=n)))
    energy = U[np.arange(n), ys].sum(1)
    for (K, mu), (i, j) in itertools.product(terms, itertools.combinations(range(n), 2)):
        energy += K[i, j] * mu[ys[:, i], ys[:, j]]
    q, log_z = Q[np.arange(n), ys].prod(1), logsumexp(-energy)
    return (xlogy(q, q) + q * (energy + log_z)).sum(), log_z


def solve_rows(e, S, q):
    """Solve q = softmax(S q - e) for each row, by a damped iteration that always converges."""
    center = np.eye(e.shape[1]) - 1 / e.shape[1]
    step = 1 / (1 + 0.5 * np.linalg.norm(center @ S @ center, 2, axis=(1, 2))[:, None])
    self_message = np.einsum("iab,ib->ia", S, q)
    for _ in range(100_000):
        change = np.einsum("iab,ib->ia", S, softmax(self_message - e, axis=1)) - self_message
        self_message += step * change
        if np.abs(change).max() <= 1e-13 * (1 + np.abs(self_message).max()):
            return softmax(self_message - e, axis=1)
    raise RuntimeError("no convergence")


def run_mean_field(U, terms, update, n_iter):
    Q, S = softmax(-U, axis=1), compute_self_matrices(terms)
    for _ in range(n_iter):
        e = U + sum(K @ Q @ mu for K, mu in terms)
        if update == "cccp":
            Q = solve_rows(e, S, Q)
        else:
            self_message = np.einsum("iab,ib->ia", S, Q) if update == "parallel" else 0
            Q = softmax(self_message - e, axis=1)
    return Q


def run_peer_on_points(U, features, weight, normalization, n_iter):
    dcrf = pytest.importorskip("pydensecrf.densecrf")
    crf = dcrf.DenseCRF(*U.shape)
    crf.setUnaryEnergy(np.ascontiguousarray(U.T, np.float32))
    crf.addPairwiseEnergy(
        np.ascontiguousarray(features.T, np.float32),
        weight,
        normalization=dcrf.NormalizationType[PEER_NORMALIZATIONS[normalization]],
    )
    return np.array(crf.inference(n_iter)).T


def run_peer_on_image(image, U, smoothness, appearance, n_iter=5):
    height, width, n_labels = U.shape
    crf = pytest.importorskip("pydensecrf.densecrf").DenseCRF2D(width, height, n_labels)
    crf.setUnaryEnergy(np.ascontiguousarray(U.reshape(-1, n_labels).T, np.float32))
    crf.addPairwiseGaussian(*smoothness)
    crf.addPairwiseBilateral(*appearance[:2], np.ascontiguousarray(image), appearance[2])
    return np.array(crf.inference(n_iter)).T.reshape(U.shape)
