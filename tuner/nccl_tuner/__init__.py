"""What a training job imports. It needs only the standard library, and for `Hook` the job's own PyTorch."""

from typing import TYPE_CHECKING

from nccl_tuner.client import Client, Decision, Plan, Probe, Request, Reward, Time
from nccl_tuner.errors import (
    BadReplyError,
    DeniedError,
    InvalidInputError,
    KeyConflictError,
    LostRankError,
    NotFoundError,
    TunerError,
    UnavailableError,
)
from nccl_tuner.replies import (
    ActionView,
    Controls,
    Detail,
    Event,
    Export,
    Gain,
    LaunchChoice,
    LoggedDecision,
    Policy,
    Row,
    Rule,
    SizeView,
    Summary,
    Taught,
)
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Outcome, Protocol, Status
from nccl_tuner.workload import Workload

# `Hook` is left out, so that `from nccl_tuner import *` works without PyTorch.
__all__ = [
    "Action",
    "ActionView",
    "Algorithm",
    "BadReplyError",
    "Client",
    "Collective",
    "Controls",
    "Decision",
    "DeniedError",
    "Detail",
    "Event",
    "Export",
    "Gain",
    "InvalidInputError",
    "KeyConflictError",
    "LaunchChoice",
    "LoggedDecision",
    "LostRankError",
    "NotFoundError",
    "Outcome",
    "Plan",
    "Policy",
    "Probe",
    "Protocol",
    "Request",
    "Reward",
    "Row",
    "Rule",
    "SizeView",
    "Status",
    "Summary",
    "Taught",
    "Time",
    "TunerError",
    "UnavailableError",
    "Workload",
]

if TYPE_CHECKING:
    from nccl_tuner.torch import Hook as Hook
else:

    def __getattr__(name: str) -> object:
        """`Hook` needs PyTorch, which is loaded only when it is asked for."""
        if name == "Hook":
            from nccl_tuner.torch import Hook

            return Hook
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
