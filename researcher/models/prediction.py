"""A model's predictions for a set of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import pandas as pd

from datasite_crypto import Array
from researcher.errors import StudyError

MEASURES = ("total", "aleatoric", "epistemic")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions with one entry per row. An attribute that does not apply is None.

    Attributes:
        label: The most probable class, or a regression's `mean`.
        probabilities: The class probabilities, shape (rows, classes).
        mean: A regression's predicted value.
        classes: The class labels, in the order of `probabilities`. Empty for regression.
        index: The index of the input, if it was a DataFrame.
        total: With a `method`, the sum of `aleatoric` and `epistemic`. All three are entropies in
            nats, or a regression's variances.
        aleatoric: The uncertainty due to noise in the data.
        epistemic: The uncertainty due to the model's parameters.
        variance: The variance of SNGP's outputs.
    """

    label: Array
    probabilities: Any = None
    mean: Any = None
    classes: Sequence[str | float] = ()
    index: Any = None
    total: Any = None
    aleatoric: Any = None
    epistemic: Any = None
    variance: Any = None

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper bounds of a regression's prediction interval.

        Args:
            level: The interval's coverage probability, between 0 and 1.

        Raises:
            StudyError: The model is not a regression with a `method`, or `level` is out of range.
        """
        if self.mean is None or self.total is None or not 0 < level < 1:
            raise StudyError(
                "An interval needs a regression with a `method`, and a level in (0, 1)."
            )
        margin = NormalDist().inv_cdf(0.5 + level / 2) * self.total**0.5
        return self.mean - margin, self.mean + margin

    @property
    def low(self) -> Array:
        """The lower bound of the 95% prediction interval."""
        return self.interval()[0]

    @property
    def high(self) -> Array:
        """The upper bound of the 95% prediction interval."""
        return self.interval()[1]

    @property
    def table(self) -> pd.DataFrame:
        """The predictions and uncertainty measures as a DataFrame."""
        columns = {"label": self.label} if self.classes else {"mean": self.mean}
        columns |= {f"P({name})": self.probabilities[:, i] for i, name in enumerate(self.classes)}
        if self.total is not None:
            columns |= {} if self.classes else {"low": self.low, "high": self.high}
            columns |= {name: getattr(self, name) for name in MEASURES}
        return pd.DataFrame(columns, self.index)

    def __len__(self) -> int:
        return len(self.label)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=20)
