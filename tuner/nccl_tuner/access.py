"""The tokens that the service and its callers share."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from nccl_tuner.errors import InvalidInputError

JOB_ROUTES = ("/v1/decisions", "/v1/plans", "/v1/rewards", "/v1/export")
"""What the job's token may call. Every other route needs the admin's."""

_PRINTABLE_ASCII = re.compile("[!-~]+")


@dataclass(frozen=True)
class Tokens:
    job: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for token in (self.job, self.admin):
            if token and not _PRINTABLE_ASCII.fullmatch(token):
                raise InvalidInputError("TUNER_TOKEN and TUNER_ADMIN_TOKEN must be printable ASCII, with no spaces")

    def __bool__(self) -> bool:
        return bool(self.job or self.admin)

    @classmethod
    def from_environment(cls) -> Tokens:
        return cls(
            job=os.environ.get("TUNER_TOKEN", "").strip(),
            admin=os.environ.get("TUNER_ADMIN_TOKEN", "").strip(),
        )
