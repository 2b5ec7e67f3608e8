"""The owner's side of Datasite, and the few names that a researcher's job imports."""

from datasite.core.contribution import Contribution, Range
from datasite.core.devices import device
from datasite.core.errors import DatasiteError

__all__ = ["Contribution", "DatasiteError", "Range", "device"]
