"""The researcher API: join sites, submit a study, and run its rounds."""

lazy from datasite.models.methods import MFVI, SNGP, Ensemble, MCDropout
lazy from datasite.models.spec import CNN, MLP, Linear
lazy from datasite.plans.training.strategies import FedAdam, FedAvg, FedAvgM, FedProx, Scaffold
lazy from datasite.privacy.spec import Privacy
lazy from researcher.client.credentials import join
lazy from researcher.client.sites import Sites, connect
lazy from researcher.client.status import SiteStatus, StudySummary
lazy from researcher.client.study import Study
lazy from researcher.errors import StudyError
lazy from researcher.models.model import Model, load
lazy from researcher.models.perturbation import perturb
lazy from researcher.models.prediction import Prediction
lazy from researcher.models.robustness import RobustnessResult, check_robustness
lazy from researcher.plans.base import Plan
lazy from researcher.plans.describe.plan import Describe
lazy from researcher.plans.describe.result import DescribeResult
lazy from researcher.plans.evaluation.plan import Evaluation
lazy from researcher.plans.evaluation.result import EvaluationResult
lazy from researcher.plans.private_describe.result import PrivateDescribeResult
lazy from researcher.plans.regression.plan import Regression
lazy from researcher.plans.regression.result import RegressionResult
lazy from researcher.plans.run import Total
lazy from researcher.plans.training.loop import Diverged
lazy from researcher.plans.training.plan import Training
lazy from researcher.plans.training.result import TrainingResult
lazy from researcher.reporting.result import Result
lazy from researcher.simulation.cluster import LocalCluster
lazy from researcher.simulation.launch import local_cluster

__all__ = [
    "CNN",
    "MFVI",
    "MLP",
    "SNGP",
    "Describe",
    "DescribeResult",
    "Diverged",
    "Ensemble",
    "Evaluation",
    "EvaluationResult",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedProx",
    "Linear",
    "LocalCluster",
    "MCDropout",
    "Model",
    "Plan",
    "Prediction",
    "Privacy",
    "PrivateDescribeResult",
    "Regression",
    "RegressionResult",
    "Result",
    "RobustnessResult",
    "Scaffold",
    "SiteStatus",
    "Sites",
    "Study",
    "StudyError",
    "StudySummary",
    "Total",
    "Training",
    "TrainingResult",
    "check_robustness",
    "connect",
    "join",
    "load",
    "local_cluster",
    "perturb",
]
