"""The identity of a workload."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

_ID_BYTES = 8


@dataclass(frozen=True)
class Workload:
    """A kind of job on a kind of cluster. A difference in any field means a separate policy."""

    name: str
    nodes: int
    ranks: int
    fingerprint: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def id(self) -> str:
        """The workload's name in URLs: the same in every process and database."""
        identity = json.dumps([self.name, self.nodes, self.ranks, sorted(self.fingerprint.items())])
        return hashlib.blake2b(identity.encode(), digest_size=_ID_BYTES).hexdigest()
