"""The signed approvals that allow a round with `min_sites` to omit sites."""

from collections.abc import Callable, Collection, Mapping

from datasite.request.document import Request
from datasite_crypto import is_valid_approval


class Approvals:
    def __init__(
        self, request: Request, signatures: dict[str, bytes], save: Callable[[], None]
    ) -> None:
        """Store `signatures` by site name, and call `save` after each addition."""
        self._request, self._signatures, self._save = request, signatures, save
        self._identities = {member.name: member.identity for member in request.message.roster}

    def add(self, signatures: Mapping[str, bytes]) -> None:
        """Store the valid `signatures`. A request without `min_sites` needs none."""
        if not self._request.message.min_sites:
            return
        request_id = bytes.fromhex(self._request.id)
        if new_signatures := {
            site: signature
            for site, signature in signatures.items()
            if site not in self and is_valid_approval(self._identities[site], request_id, signature)
        }:
            self._signatures.update(new_signatures)
            self._save()

    def __contains__(self, site: str) -> bool:
        return site in self._signatures

    def is_required(self, refusing_site: str, has_run: bool) -> bool:
        """Return whether a refusal by `refusing_site` blocks the study, even under `min_sites`.

        It does if the site never approved, or revoked its approval before any round had run.
        """
        return refusing_site not in self or not has_run

    def get_for_omitted(self, present_sites: Collection[str]) -> list[bytes]:
        """Return the approvals of the sites not in `present_sites`, in roster order."""
        return [self._signatures[s] for s in self._request.sites if s not in present_sites]
