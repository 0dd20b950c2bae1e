from . import theory
from .api.mean_field import mean_field
from .api.refine import refine
from .core.errors import FieldwiseError, MissingExtraError, TooLargeError
from .core.results import History, MapResult, MarginalResult, Status
from .dense.crf import DenseCRF
from .dense.gaussian_filter import gaussian_filter
from .dense.model.parameters import Parameters
from .dense.model.terms import Appearance, Gaussian, Smoothness
from .dense.refine import RefineResult
from .io.models import read_model, write_model
from .learn.evaluate import Report, evaluate
from .learn.fit import FitResult, fit
from .learn.sample import Sample
from .pipeline.dataset import SampleDirectory
from .pipeline.refine_directory import refine_directory
from .pipeline.refine_file import refine_file
from .pipeline.reports import DirectoryReport, FileReport
from .sparse.exact.results import EliminationResult, InferenceResult
from .sparse.information import entropy, kl_divergence
from .sparse.model.base import SparseModel
from .sparse.model.factor_graph import FactorGraph
from .sparse.model.grid import contrast_weights
from .sparse.model.pairwise_models import GraphModel, GridModel
from .sparse.model.terms import Potts, TruncatedLinear, TruncatedQuadratic
from .sparse.results import LpResult, PartitionResult
from .sparse.solvers.alpha_expansion import alpha_expansion
from .sparse.solvers.automatic import minimize
from .sparse.solvers.belief_propagation import PropagationResult, belief_propagation
from .sparse.solvers.log_partition import log_partition
from .sparse.solvers.lp_bound import lp_bound
from .sparse.solvers.marginals import compute_marginals, sample_labelings
from .sparse.solvers.mean_field import MeanFieldResult
from .sparse.solvers.trws import trws
from .sparse.solvers.variable_elimination import variable_elimination
from .vision import StereoResult, denoise, match_stereo

__all__ = [
    "Appearance",
    "DenseCRF",
    "DirectoryReport",
    "EliminationResult",
    "FactorGraph",
    "FieldwiseError",
    "FileReport",
    "FitResult",
    "Gaussian",
    "GraphModel",
    "GridModel",
    "History",
    "InferenceResult",
    "LpResult",
    "MapResult",
    "MarginalResult",
    "MeanFieldResult",
    "MissingExtraError",
    "Parameters",
    "PartitionResult",
    "Potts",
    "PropagationResult",
    "RefineResult",
    "Report",
    "Sample",
    "SampleDirectory",
    "Smoothness",
    "SparseModel",
    "Status",
    "StereoResult",
    "TooLargeError",
    "TruncatedLinear",
    "TruncatedQuadratic",
    "alpha_expansion",
    "belief_propagation",
    "compute_marginals",
    "contrast_weights",
    "denoise",
    "entropy",
    "evaluate",
    "fit",
    "gaussian_filter",
    "kl_divergence",
    "log_partition",
    "lp_bound",
    "match_stereo",
    "mean_field",
    "minimize",
    "read_model",
    "refine",
    "refine_directory",
    "refine_file",
    "sample_labelings",
    "theory",
    "trws",
    "variable_elimination",
    "write_model",
]
