"""Caches that a site holds between rounds. They save time, and no result depends on them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from datasite.features.encoding import FeatureEncoder
from datasite.models.spec import ModelSpec
from datasite_crypto import Array


class LastResultCache[Value]:
    """Memoises the most recent result, keyed by the values of its input tensors."""

    def __init__(self) -> None:
        self._last: tuple[list[Tensor], Value] | None = None

    def get_or_compute(
        self, inputs: Sequence[Tensor | Array], compute: Callable[[], Value]
    ) -> Value:
        key = [torch.as_tensor(tensor) for tensor in inputs]
        last_key = self._last[0] if self._last else []
        is_hit = len(last_key) == len(key) and all(map(torch.equal, key, last_key, strict=True))
        if not (self._last and is_hit):
            self._last = None  # frees its memory first
            self._last = [tensor.clone() for tensor in key], compute()
        return self._last[1]


class TensorDataset:
    """A subset of a site's rows as tensors, cached until `scaling` changes."""

    def __init__(self, model_spec: ModelSpec, encoder: FeatureEncoder, row_indices: Array) -> None:
        self._model_spec, self._encoder, self.row_indices = model_spec, encoder, row_indices
        self._cache = LastResultCache[tuple[Tensor, Tensor]]()

    def get_tensors(self, scaling: Array) -> tuple[Tensor, Tensor]:
        """Return the inputs and the float64 targets: class indices, or scaled values."""
        return self._cache.get_or_compute([scaling], lambda: self._encode_tensors(scaling))

    def get_loss_tensors(self, scaling: Array) -> tuple[Tensor, Tensor]:
        x, y = self.get_tensors(scaling)
        return x, y.long() if len(self._model_spec.classes) > 2 else y.float()

    def _encode_tensors(self, scaling: Array) -> tuple[Tensor, Tensor]:
        x = self._encoder.encode_rows(self._model_spec.features, scaling, self.row_indices)
        y = self._encoder[self._model_spec.target][self.row_indices]
        if not self._model_spec.classes:
            y = (y - scaling[0, -1]) * scaling[1, -1]
        return torch.from_numpy(x), torch.from_numpy(y.astype(np.float64))
