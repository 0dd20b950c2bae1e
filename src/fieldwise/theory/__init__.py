"""The theory behind the sparse solvers, as functions to run and inspect."""

from fieldwise.sparse.covers.cover import TreeCover
from fieldwise.sparse.covers.split import Split
from fieldwise.theory.agreement import agreed_labels, weak_tree_agreement
from fieldwise.theory.forest import Marginals, MinMarginals, marginals, min_marginals
from fieldwise.theory.overcomplete import (
    is_normal_form,
    normal_form,
    phi,
    reparameterize,
    theta,
)

__all__ = [
    "Marginals",
    "MinMarginals",
    "Split",
    "TreeCover",
    "agreed_labels",
    "is_normal_form",
    "marginals",
    "min_marginals",
    "normal_form",
    "phi",
    "reparameterize",
    "theta",
    "weak_tree_agreement",
]
