"""What a training job imports. It loads no web stack, no SQL and no numpy."""

from tuner.client import Client, Decision, Request, Reward, Time
from tuner.errors import (
    BadReplyError,
    DeniedError,
    InvalidInputError,
    KeyConflictError,
    LostRankError,
    NotFoundError,
    TunerError,
    UnavailableError,
)
from tuner.vocabulary import Action, Algorithm, Collective, Outcome, Protocol, Status
from tuner.workload import Workload

__all__ = [
    "Action",
    "Algorithm",
    "BadReplyError",
    "Client",
    "Collective",
    "Decision",
    "DeniedError",
    "InvalidInputError",
    "KeyConflictError",
    "LostRankError",
    "NotFoundError",
    "Outcome",
    "Protocol",
    "Request",
    "Reward",
    "Status",
    "Time",
    "TunerError",
    "UnavailableError",
    "Workload",
]
