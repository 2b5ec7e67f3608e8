"""The options of `Training`, their defaults, and their conversion to a spec."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import msgspec

from datasite.data.columns import normalize_name
from datasite.models.methods import Method
from datasite.models.spec import Linear, ModelSpec
from datasite.plans.private_training.spec import PrivateTrainingSpec
from datasite.plans.training.spec import TrainingSpec
from datasite.plans.training.strategies import FedAvg, Scaffold, Strategy
from datasite.privacy.spec import Privacy
from researcher.models.model import as_module_class
from researcher.plans import privacy
from researcher.plans.base import Plan
from researcher.plans.evaluation.plan import check_per_site
from researcher.plans.privacy import BoundsOption
from researcher.plans.schema import FederatedSchema, Levels
from researcher.plans.training import model_builder, private_defaults
from researcher.plans.training.loop import count_batches
from researcher.plans.training.result import TrainingResult

_MIN_SCAFFOLD_ROUNDS = 15  # in fewer, longer rounds, Scaffold's correction is stale
_Task = Literal["binary", "multiclass", "classification", "regression"]


@dataclass(frozen=True)
class Training(Plan[TrainingResult]):
    """Train a model across the sites to predict a column. The result is a `TrainingResult`.

    An option that is None gets a default that depends on the data and on `privacy`. They are
    listed in docs/plans.md and docs/privacy.md.

    Args:
        target: The column to predict. Rows where it is missing are excluded.
        features: The input columns. By default, all but the target and the person column.
        model: "linear", "mlp", "cnn", a `Linear`, `MLP` or `CNN`, or an `nn.Module` class. By
            default an MLP, or a CNN for images.
        method: An uncertainty method: `MCDropout`, `MFVI`, `SNGP` or `Ensemble`.
        task: Classification or regression. By default it is inferred from the target.
        categorical: Numeric columns to treat as categories. Text columns always are.
        levels: The levels of a category, by column name. By default, those that sites publish.
        rounds: The number of training rounds.
        epochs: Passes over a site's training rows in each round. It may be a fraction.
        batch_size: Rows per batch. By default it is proportional to each site's row count.
        optimizer: The sites' optimizer, whose state is reset each round.
        learning_rate: The initial learning rate of `optimizer`.
        schedule: How the learning rate changes over the rounds.
        weight_decay: The coefficient of the L2 penalty.
        strategy: How the sites' updates are combined: `FedAvg`, `FedProx`, `FedAvgM`, `FedAdam`
            or `Scaffold`.
        test_share: The fraction of each site's rows to hold out for scoring.
        seed: Seeds the initial weights, the train/test split and the batches.
        per_site: Whether to also request each site's confusion matrices. Needs 2 to 45 classes.
        privacy: The differential privacy parameters. With them, the sites train by DP-SGD.
        bounds: With `privacy`, the `(low, high)` range to clip a column to, by column name. By
            default it is derived from the published range.
    """

    target: str
    features: Sequence[str] | None = None
    _: KW_ONLY
    model: Any = None
    method: Method = None
    task: Literal["classification", "binary", "multiclass", "regression"] | None = None
    categorical: Sequence[str] = ()
    levels: Levels | None = None
    rounds: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    optimizer: Literal["adam", "sgd"] | None = None
    learning_rate: float | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: float | None = None
    strategy: Strategy | None = None
    test_share: float = 0.25
    seed: int = 0
    per_site: bool = False
    privacy: Privacy | None = None
    bounds: BoundsOption | None = None

    @property
    def custom_class(self) -> Any:
        return as_module_class(self.model)

    def build_spec(self, schema: FederatedSchema) -> TrainingSpec:
        task = schema.convert_option("task", self.task, _Task | None, None)
        has_levels = normalize_name(self.target) in map(normalize_name, self.levels or ())
        if task:
            is_classification = task != "regression"
        else:
            is_classification = has_levels or schema.is_classification_target(self.target)
        target = schema.get_target(self.target, is_classification, self.levels)
        names = schema.resolve_names(self.features, exclude=[self.target])
        categorical = schema.resolve_names(self.categorical)
        model_spec = model_builder.build_model_spec(
            schema, target, names, categorical, self.levels, self.model, self.method
        )
        model_builder.check_model(schema, model_spec, self.custom_class)
        check_per_site(schema, model_spec, self.per_site)
        is_image = model_spec.features[0].is_image
        defaults: dict[str, Any] = {
            "rounds": 40 if is_image else 100,
            "epochs": 1.0,
            "batch_size": None,
            "optimizer": "adam",
            "learning_rate": 0.05 if self.optimizer == "sgd" else 0.003 if is_image else 0.01,
            "schedule": "cosine",
            "weight_decay": None,
            # Tabular data differs most between sites, and Scaffold's extra step is cheap for it.
            "strategy": FedAvg() if is_image else Scaffold(),
            "test_share": 0.25,
            "seed": 0,
            "per_site": False,
        }
        if isinstance(model_spec.model, Linear) and not is_image and not model_spec.method:
            defaults["learning_rate"] = 0.05
        if self.privacy is not None:
            return self._build_private_spec(schema, model_spec, defaults)
        privacy.check_no_bounds(schema, self.bounds)
        options = self._resolve_options(schema, defaults)
        if self.strategy is None and options["rounds"] < _MIN_SCAFFOLD_ROUNDS:
            options["strategy"] = FedAvg()
        if self.epochs is None:
            options["epochs"] = _choose_epochs(schema, options["rounds"], is_image)
        return TrainingSpec(model_spec=model_spec, person=schema.person, **options)

    def _resolve_options(
        self, schema: FederatedSchema, defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        field_types = {field.name: field.type for field in msgspec.structs.fields(TrainingSpec)}
        options = dict(defaults)
        for name, default in defaults.items():
            if (value := getattr(self, name)) is not None:
                options[name] = schema.convert_option(name, value, field_types[name], default)
        return options

    def _build_private_spec(
        self, schema: FederatedSchema, model_spec: ModelSpec, defaults: Mapping[str, Any]
    ) -> PrivateTrainingSpec:
        variables = model_spec.variables
        fields = privacy.build_privacy_fields(schema, self.privacy, variables, self.bounds)
        signal_to_noise = privacy.estimate_signal_to_noise(schema, fields["privacy"])
        if self.model is None:
            model = private_defaults.choose_model(model_spec, signal_to_noise)
            model_spec = msgspec.structs.replace(model_spec, model=model)
        overrides = private_defaults.choose_options(model_spec, signal_to_noise, fields["privacy"])
        options = self._resolve_options(schema, {**defaults, **overrides})
        rate = private_defaults.choose_sample_rate(schema, model_spec, options["batch_size"])
        batch_count = 1 if self.epochs is None else max(1, round(options["epochs"] / rate))
        options["epochs"] = min(batch_count * rate, 10_000)
        bins = private_defaults.choose_bin_count(signal_to_noise * options["test_share"])
        fields |= {"sample_rate": rate, "bins": bins}
        spec = PrivateTrainingSpec(model_spec=model_spec, person=schema.person, **options, **fields)
        schema.problems += spec.find_uncovered_options()
        if model_spec.method and not (model_spec.classes or spec.test_share):
            schema.problems.append(
                "Private regression with a `method` needs test_share > 0 to estimate variance."
            )
        return spec


def _choose_epochs(schema: FederatedSchema, rounds: int, is_image: bool) -> float:
    """Return epochs per round that total several hundred steps and at least a few passes."""
    steps, passes = (400, 5) if is_image else (800, 10)
    batch_count = count_batches(schema.row_count, schema.site_count, is_image)
    total_epochs = max(passes, min(200, steps / batch_count))
    return float(f"{min(total_epochs / rounds, 5):.2g}")
