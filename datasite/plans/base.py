"""What every plan's spec provides. A spec is the plan as a request carries it: plain data."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec

from datasite.core.errors import InvalidMessageError
from datasite.core.structs import TaggedStruct
from datasite.features.variables import Variable
from datasite.models.spec import Custom
from datasite.privacy.spec import Privacy
from datasite_proto.v1.request_pb2 import Request as RequestMessage


class PlanSpec(TaggedStruct, frozen=True, kw_only=True):
    """Base class of plan specs. The tag is the plan's name in stored requests, so it never changes.

    Attributes:
        VERSION: Raise it whenever the plan's fields, or what its site steps compute, change.
        STEPS: Each step that a request may have, in order, with what it releases, for the review.
        CAVEAT: A limit on the plan's protection, which the review shows.
        person: The column that identifies people, or "" if each row is one person.
    """

    VERSION: ClassVar[int] = 1
    STEPS: ClassVar[Mapping[str, str]] = {}
    CAVEAT: ClassVar[str] = ""

    person: str

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The columns that the plan reads, apart from `person`."""
        raise NotImplementedError

    def describe(self) -> dict[str, str]:
        """Return everything that the spec fixes, in plain words, under short labels."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def column_names(self) -> list[str]:
        names = [*(variable.name for variable in self.variables), *filter(None, [self.person])]
        return list(dict.fromkeys(names))

    @property
    def custom_model(self) -> Custom | None:
        """The researcher's own model class, which the request's source defines."""
        return None

    def get_privacy(self) -> Privacy | None:
        """Return the differential privacy guarantee, which is charged to the dataset's budget."""
        return None

    def find_violations(self, request: RequestMessage, person_column: str) -> list[str]:
        """Return why a site whose data identifies people by `person_column` must refuse it."""
        return []

    def check_supported(self) -> None:
        """Raise InvalidMessageError unless this installation can run the plan."""

    def with_retries(self, retries: int) -> Self:
        """Return the spec for a request that allows `retries` retries."""
        return self

    def shorten_for_dry_run(self) -> Self:
        """Return a spec with the same output layouts, whose steps take less time."""
        return self


class UnsupportedSpec(PlanSpec, frozen=True):
    """A plan whose name or version is not installed. Its request can be read, but cannot run."""

    version: int
    fields: dict[str, Any]

    @property
    def variables(self) -> tuple[Variable, ...]:
        return ()

    @property
    def name(self) -> str:
        return self.fields["type"][:80]  # type: ignore[no-any-return]

    def describe(self) -> dict[str, str]:
        return {"Plan": self._explain(), "Options": msgspec.json.encode(self.fields).decode()}

    def find_violations(self, request: RequestMessage, person_column: str) -> list[str]:
        return [self._explain()]

    def check_supported(self) -> None:
        raise InvalidMessageError(self._explain())

    def _explain(self) -> str:
        return (
            f"This Datasite does not run version {self.version} of the plan {self.name!r}. "
            "Upgrade whichever side is older, and submit the study again."
        )
