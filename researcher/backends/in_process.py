"""Runs a plan's steps in this process, for a dry run on mocks.

The fixed-point encoding, the aggregation and the per-site policy are the same as at real sites.
Only the masks, the network and the sandbox are omitted.
"""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import datasite_crypto as crypto
from datasite.core.contribution import Contribution
from datasite.core.settings import Settings
from datasite.data.frames import Data
from datasite.plans.base import PlanSpec
from datasite.plans.registry import create_site
from datasite.policy import per_site
from datasite.request.steps import Step
from datasite.worker.job import flatten_contribution, infer_output_layout
from datasite_proto.v1 import request_pb2 as pb
from researcher.coordinator.totals import decode_total, explain_aggregation_error
from researcher.errors import JobFailedError
from researcher.plans.run import StepSpec, Total

_NO_MASKS = crypto.RoundKeys(b"", [])


class InProcessBackend:
    def __init__(
        self,
        spec: PlanSpec,
        site_data: Mapping[str, Data],
        custom_class: Any = None,
        steps: Mapping[str, StepSpec] | None = None,
    ) -> None:
        """Simulate one site per item of `site_data`. `steps` declares any per-site statistics."""
        with _preserve_random_state():
            self._sites = {
                name: create_site(spec, data, custom_class) for name, data in site_data.items()
            }
        self._row_counts = [len(data[spec.column_names[0]]) for data in site_data.values()]
        self._per_site_names = {name: step.per_site for name, step in (steps or {}).items()}

    def _compute_contributions(self, step: str, arguments: Mapping[str, Any]) -> list[Contribution]:
        with _preserve_random_state(), np.errstate(all="ignore"):
            return [getattr(site, step)(**arguments) for site in self._sites.values()]

    def infer_layout(self, step: str, arguments: Mapping[str, Any]) -> pb.Output:
        return infer_output_layout(self._compute_contributions(step, arguments)[0])

    def run_round(
        self, name: str, number: int, arguments: Mapping[str, Any], _sites: Sequence[str] | None
    ) -> Total:
        contributions = self._compute_contributions(name, arguments)
        step = Step(
            pb.Step(
                name=name,
                arguments=pb.Node(branch=pb.Branch()),
                output=infer_output_layout(contributions[0]),
                rounds=1,
                per_site=self._per_site_names.get(name),
            )
        )
        aggregator = crypto.Aggregator(step.get_layout(len(contributions)))
        aggregator.begin_round()
        try:
            shares = [self._encode_shares(step, *item) for item in enumerate(contributions)]
            for index, site_shares in enumerate(shares):
                aggregator.first.add_chunks(index, b"".join(site_shares.iter_first_share()))
            if bounds := aggregator.compute_bounds():
                for index, site_shares in enumerate(shares):
                    second_share = b"".join(site_shares.iter_second_share(bounds))
                    aggregator.second.add_chunks(index, second_share)
            return decode_total(step, list(self._sites), aggregator)
        except crypto.UnrepresentableError:
            raise JobFailedError(
                "On the mocks, a result is not finite.", pb.Failure.NOT_FINITE
            ) from None
        except (crypto.ZeroWeightError, crypto.DtypeOverflowError) as error:
            raise explain_aggregation_error(error, number) from None

    def _encode_shares(
        self, step: Step, site_index: int, contribution: Contribution
    ) -> crypto.Shares:
        site_count, results = len(self._sites), flatten_contribution(step, contribution)
        if step.per_site:
            row_count = self._row_counts[site_index]
            results, _ = per_site.append_table(
                step, results, site_index, site_count, row_count, Settings.small_count
            )
        return crypto.Shares(step.get_layout(site_count), _NO_MASKS, results, contribution.weight)


def _preserve_random_state() -> contextlib.AbstractContextManager[Any]:
    """Fork torch's RNG, because steps seed it and must not change the caller's random state."""
    torch = sys.modules.get("torch")
    return torch.random.fork_rng([]) if torch else contextlib.nullcontext()
