"""A site's steps of `Regression`, on the complete cases."""

import numpy as np
from scipy.special import expit, gammaln

from datasite.core.contribution import Contribution
from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.moments import sum_moments
from datasite.plans.regression.spec import RegressionSpec
from datasite_crypto import Array

_MAX_LOG_MEAN = 50


class RegressionSite:
    def __init__(self, spec: RegressionSpec, data: Data) -> None:
        self._spec, self._encoder = spec, FeatureEncoder(data, spec.variables)
        has_missing = np.any([self._encoder.get_missing_mask(v) for v in spec.variables], axis=0)
        self._complete_rows = np.flatnonzero(~has_missing)

    def moments(self, **arguments: Array) -> Contribution:
        spec, encoder = self._spec, self._encoder
        contribution = sum_moments(encoder, spec.variables, [self._complete_rows], **arguments)
        is_invalid = encoder[spec.target] < (0 if spec.family == "poisson" else -np.inf)
        if spec.exposure:
            is_invalid |= encoder[spec.exposure] <= 0
        contribution.sum["unfit_rows"] = int(is_invalid[self._complete_rows].sum())
        return contribution

    def newton(self, scaling: Array, coefficients: Array) -> Contribution:
        """Return the loss at `coefficients`, with its gradient and Hessian.

        The design matrix is an intercept and every scaled slot. `overshot` is 1 if the Poisson mean
        would overflow, which makes the coordinator shorten its step.
        """
        spec, encoder, width = self._spec, self._encoder, len(coefficients)
        loss, gradient, hessian, overshot = 0.0, np.zeros(width), np.zeros((width, width)), 0
        for block in iter_blocks(spec.variables, self._complete_rows):
            features = encoder.encode_rows(spec.features, scaling, block, np.float64)
            x = np.column_stack([np.ones(len(block)), features])
            y, linear = encoder[spec.target][block], x @ coefficients
            if spec.family == "gaussian":
                y = (y - scaling[0, width - 1]) * scaling[1, width - 1]
                residual, curvature, losses = y - linear, np.ones(len(y)), (y - linear) ** 2 / 2
            elif spec.family == "binomial":
                sign = 2 * y - 1  # this form stays accurate for probabilities near 1
                residual, losses = sign * expit(-sign * linear), np.logaddexp(0, -sign * linear)
                curvature = expit(linear) * expit(-linear)
            else:
                linear += np.log(encoder[spec.exposure][block]) if spec.exposure else 0
                if linear.max() > _MAX_LOG_MEAN:
                    overshot = 1
                    break
                curvature = np.exp(linear)
                residual, losses = y - curvature, curvature - y * linear + gammaln(y + 1)
            loss += losses.sum()
            gradient -= x.T @ residual
            x *= np.sqrt(curvature)[:, None]
            hessian += x.T @ x
        sums = {"loss": loss, "gradient": gradient, "hessian": hessian, "overshot": overshot}
        return Contribution(sum=sums)
