"""Multitask Gaussian processes as Pyro primitives, for SVI and MCMC."""

from .inference.guides import AutoSVGP
from .inference.natural import NaturalGradient
from .inference.nuts import NUTS
from .inference.recentre import Recentre
from .kernels.base import Kernel
from .kernels.custom import CustomKernel
from .kernels.inputs import Linear, Matern12, Matern32, Matern52, Periodic, SquaredExponential
from .kernels.priors import LKJCholesky
from .kernels.tasks import ICM, LMC, Independent
from .likelihoods.classes import Logit, Ordinal, Probit
from .likelihoods.counts import Binomial, NegativeBinomial, Poisson
from .likelihoods.expected import Expected
from .likelihoods.gaussian import Gaussian
from .likelihoods.mixed import Mixed
from .likelihoods.mixtures import Heteroscedastic, StudentT
from .likelihoods.multiclass import RobustMax, Softmax
from .processes.collapsed import CollapsedGP
from .processes.exact import GP
from .processes.means import LinearMean
from .processes.sites import fixed
from .processes.sparse import SparseGP
from .workflow.fitting import fit
from .workflow.model import MultitaskGP
from .workflow.plots import plot_correlation, plot_predictions, plot_training
from .workflow.posterior import Posterior
from .workflow.prediction import Prediction
from .workflow.sampling import sample
from .workflow.saving import load

__all__ = [
    "GP",
    "ICM",
    "LMC",
    "NUTS",
    "AutoSVGP",
    "Binomial",
    "CollapsedGP",
    "CustomKernel",
    "Expected",
    "Gaussian",
    "Heteroscedastic",
    "Independent",
    "Kernel",
    "LKJCholesky",
    "Linear",
    "LinearMean",
    "Logit",
    "Matern12",
    "Matern32",
    "Matern52",
    "Mixed",
    "MultitaskGP",
    "NaturalGradient",
    "NegativeBinomial",
    "Ordinal",
    "Periodic",
    "Poisson",
    "Posterior",
    "Prediction",
    "Probit",
    "Recentre",
    "RobustMax",
    "Softmax",
    "SparseGP",
    "SquaredExponential",
    "StudentT",
    "fit",
    "fixed",
    "load",
    "plot_correlation",
    "plot_predictions",
    "plot_training",
    "sample",
]
