"""A trained model that predicts from raw rows, and its storage as safetensors and JSON."""

import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import nn

from datasite.core.text import format_list
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.variables import count_slots, get_labels
from datasite.models import networks, prediction
from datasite.models.networks import Parameters
from datasite.models.spec import Custom, ModelSpec
from datasite_crypto import Array
from researcher.errors import StudyError, public_api
from researcher.models.prediction import Prediction

FORMAT = 1
WEIGHTS_FILE, METADATA_FILE = "model.safetensors", "model.json"
_CUSTOM_CLASSES: weakref.WeakValueDictionary[str, type[nn.Module]] = weakref.WeakValueDictionary()


class _Header(msgspec.Struct):
    format: int


class _Metadata(_Header):
    model_spec: ModelSpec = msgspec.field(name="blueprint")
    centre: list[float]
    factor: list[float]
    noise: float
    weights_sha256: str


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model with its preprocessing, from a `TrainingResult` or from `load`.

    Attributes:
        model_spec: The features, target, architecture and uncertainty method.
        scaling: The centre and scale factor of each encoded slot, shape (2, slots).
        params: The network's state dict.
        noise: The residual variance of a regression, in scaled target units.
        custom: The researcher's own `nn.Module` class, if the model uses one.
    """

    model_spec: ModelSpec
    scaling: Array
    params: Parameters
    noise: float
    custom: type[nn.Module] | None = None

    @property
    def features(self) -> list[str]:
        """The names of the input columns."""
        return [feature.name for feature in self.model_spec.features]

    @property
    def classes(self) -> list[str | float]:
        """The class labels, in the order of the predicted probabilities. Empty for regression."""
        return get_labels(self.model_spec.target)

    @cached_property
    def network(self) -> nn.Module:
        """The torch module, which takes what `encode` returns. Move it to predict on a GPU."""
        with torch.random.fork_rng([]):
            network = networks.build_network(self.model_spec, self.custom)
        network.load_state_dict(self.params)
        return network.eval()

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the weights and the scaling, in hexadecimal."""
        return hashlib.sha256(self._serialize_weights() + self.scaling.tobytes()).hexdigest()

    def create_encoder(self, data: Any) -> FeatureEncoder:
        features = self.model_spec.features
        if isinstance(data, np.ndarray | torch.Tensor) and len(features) == 1:
            data = {features[0].name: np.asarray(data)}
        if not isinstance(data, pd.DataFrame | Mapping):
            raise StudyError(
                f"Pass a DataFrame or a dict of arrays, with {format_list(self.features)}."
            )
        return FeatureEncoder(data, features)

    @public_api
    def encode(self, data: Any) -> torch.Tensor:
        """Return raw rows as the network's input: imputed, scaled and one-hot, as in training.

        Args:
            data: Raw rows, as for `predict`.
        """
        features, encoder = self.model_spec.features, self.create_encoder(data)
        x = encoder.encode_rows(features, self.scaling, np.arange(encoder.row_count))
        return torch.from_numpy(x)

    @public_api
    def predict(self, data: Any) -> Prediction:
        """Return the predictions for raw rows.

        Args:
            data: A DataFrame or a dict of arrays with the model's features. Other columns are
                ignored. A model with one feature also accepts a single array.

        Raises:
            StudyError: A feature is absent, has the wrong type, or contains an infinity.
        """
        spec, encoder = self.model_spec, self.create_encoder(data)
        parts = []
        for block in [*iter_blocks(spec.features, np.arange(encoder.row_count))] or [np.arange(0)]:
            x = torch.from_numpy(encoder.encode_rows(spec.features, self.scaling, block))
            if len(invalid_rows := (~x.flatten(1).isfinite().all(dim=1)).nonzero()):
                raise StudyError(f"Row {block[int(invalid_rows[0])] + 1} has an infinite value.")
            parts.append(prediction.predict_distribution(self.network, spec, x, self.noise))
        index = data.index if isinstance(data, pd.DataFrame) else None
        return self.decode_distribution(prediction.concatenate_distributions(parts), index)

    def decode_distribution(
        self, distribution: prediction.PredictiveDistribution, index: Any = None
    ) -> Prediction:
        """Convert a predictive distribution to the target's original labels or unit."""
        mean, target_std, measures = distribution.mean.numpy(), 1.0, {}
        if not self.classes:
            target_std = 1 / self.scaling[1, -1]
            mean = self.scaling[0, -1] + target_std * mean
        if method := self.model_spec.method:
            for name in method.MEASURES:
                measures[name] = target_std**2 * getattr(distribution, name).numpy()
            measures["total"] = measures["aleatoric"] + measures["epistemic"]
        if not self.classes:
            return Prediction(mean, mean=mean, index=index, **measures)
        label = np.array(self.classes)[mean.argmax(axis=1)]
        return Prediction(label, mean, classes=self.classes, index=index, **measures)

    def _serialize_weights(self) -> bytes:
        clone = partial(torch.clone, memory_format=torch.contiguous_format)
        return safetensors.torch.save({name: clone(t) for name, t in self.params.items()})

    @public_api
    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `model.safetensors` and `model.json`, and return their directory.

        Args:
            folder: Where to write. It is created if needed, and a model in it is replaced.

        Raises:
            StudyError: The files cannot be written.
        """
        path, weights = Path(folder).expanduser(), self._serialize_weights()
        centre, factor = self.scaling.tolist()
        checksum = hashlib.sha256(weights).hexdigest()
        metadata = _Metadata(FORMAT, self.model_spec, centre, factor, self.noise, checksum)
        metadata_json = msgspec.json.format(msgspec.json.encode(metadata))
        files = {WEIGHTS_FILE: weights, METADATA_FILE: metadata_json}
        try:
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path) as staging:  # a failed write keeps old files
                for name, data in files.items():
                    (Path(staging) / name).write_bytes(data)
                for name in files:
                    (Path(staging) / name).replace(path / name)
        except OSError as error:
            raise StudyError(f"Cannot save in {path}: {error.strerror}.") from None
        return path

    def __repr__(self) -> str:
        spec = self.model_spec
        kind = f"{spec.model} with {spec.method}" if spec.method else spec.model
        return f"{kind}, predicting {spec.target.name} from {format_list(self.features)}"


@public_api
def load(folder: str | os.PathLike[str], model: type[nn.Module] | None = None) -> Model:
    """Return a model that `Model.save` wrote. No code from its files is run.

    Args:
        folder: The directory with `model.safetensors` and `model.json`.
        model: The `nn.Module` class, if the model was trained from a custom one.

    Raises:
        StudyError: The files are unreadable, damaged or in a newer format, or the custom class
            is not available.
    """
    path = Path(folder).expanduser()
    try:
        metadata_json = (path / METADATA_FILE).read_bytes()
        weights = (path / WEIGHTS_FILE).read_bytes()
        if msgspec.json.decode(metadata_json, type=_Header).format > FORMAT:
            raise StudyError(f"{path} is from a newer Datasite than this one. Upgrade Datasite.")
        metadata = msgspec.json.decode(metadata_json, type=_Metadata)
        slot_count = count_slots(metadata.model_spec.variables)
        scaling = np.array([metadata.centre, metadata.factor]).reshape(2, slot_count)
        if hashlib.sha256(weights).hexdigest() != metadata.weights_sha256:
            raise ValueError(f"{WEIGHTS_FILE} is damaged, or belongs to another model")
        custom = resolve_custom_class(metadata.model_spec, model)
        params = safetensors.torch.load(weights)
        loaded = Model(metadata.model_spec, scaling, params, metadata.noise, custom)
        loaded.network  # noqa: B018  (builds the network, to report mismatched weights here)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        raise StudyError(f"Cannot load a model from {path}: {problem}") from None
    return loaded


def as_module_class(model: Any) -> type[nn.Module] | None:
    return model if isinstance(model, type) and issubclass(model, nn.Module) else None


def resolve_custom_class(model_spec: ModelSpec, candidate: Any) -> type[nn.Module] | None:
    """Return `candidate`'s class, or else a class with the spec's name in this process."""
    if not isinstance(model_spec.model, Custom):
        return None
    name = model_spec.model.name
    if isinstance(candidate, Model):
        candidate = candidate.custom
    candidate = candidate or _CUSTOM_CLASSES.get(name)
    if custom_class := as_module_class(candidate or getattr(sys.modules["__main__"], name, None)):
        _CUSTOM_CLASSES[name] = custom_class
        return custom_class
    raise StudyError(f"The model is of your own class {name}. Define it, and pass model={name}.")
