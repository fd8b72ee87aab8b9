"""The policies, how to make one from its settings, and how to save it."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from nccl_tuner.learning.policies import rivals
from nccl_tuner.learning.policies.base import Policy
from nccl_tuner.learning.policies.default.policy import DefaultPolicy, DefaultSettings
from nccl_tuner.learning.policies.ppo import PpoPolicy, PpoSettings
from nccl_tuner.learning.policies.textbook import TextbookPolicy, TextbookSettings

__all__ = ["POLICIES", "SETTINGS", "DefaultSettings", "Policy", "PolicySettings", "create", "dump", "load"]

PolicySettings = Annotated[
    DefaultSettings
    | TextbookSettings
    | PpoSettings
    | rivals.EpsilonGreedySettings
    | rivals.UcbSettings
    | rivals.ThompsonSettings
    | rivals.SweepSettings
    | rivals.AlwaysDefaultSettings,
    Field(discriminator="name"),
]
SETTINGS: TypeAdapter[PolicySettings] = TypeAdapter(PolicySettings)

POLICIES: dict[str, Any] = {
    "default": DefaultPolicy,
    "textbook": TextbookPolicy,
    "ppo": PpoPolicy,
    "epsilon_greedy": rivals.EpsilonGreedy,
    "ucb1": rivals.Ucb,
    "thompson": rivals.Thompson,
    "sweep": rivals.Sweep,
    "always_default": rivals.AlwaysDefault,
}


def create(settings: PolicySettings) -> Policy:
    policy: Policy = POLICIES[settings.name](settings=settings)
    return policy


def dump(policy: Policy) -> str:
    """The whole state as JSON. It is stored, so a change to any policy's fields needs a database migration."""
    return _adapter(type(policy)).dump_json(policy).decode()


def load(name: str, state: str) -> Policy:
    return _adapter(POLICIES[name]).validate_json(state)


@cache
def _adapter(kind: type[Policy]) -> TypeAdapter[Policy]:
    return TypeAdapter(kind)
