"""The tokens that the service and its callers share."""

import os
import re
from dataclasses import dataclass, field
from typing import Self

from nccl_tuner.errors import InvalidInputError

JOB_ROUTES = ("/v1/decisions", "/v1/rewards", "/v1/export")


@dataclass(frozen=True)
class Tokens:
    job: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if any(token and not re.fullmatch("[!-~]+", token) for token in (self.job, self.admin)):
            raise InvalidInputError("TUNER_TOKEN and TUNER_ADMIN_TOKEN must be printable ASCII, with no spaces")

    def __bool__(self) -> bool:
        return bool(self.job or self.admin)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(*(os.environ.get(name, "").strip() for name in ("TUNER_TOKEN", "TUNER_ADMIN_TOKEN")))
