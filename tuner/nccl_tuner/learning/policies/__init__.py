"""The policies, how to make one from its settings, and how to save it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import Field, TypeAdapter

from nccl_tuner.learning.evidence.series import Evidence
from nccl_tuner.learning.policies import rivals
from nccl_tuner.learning.policies.base import Policy
from nccl_tuner.learning.policies.default.policy import DefaultPolicy, DefaultSettings
from nccl_tuner.learning.policies.ppo import PpoPolicy, PpoSettings
from nccl_tuner.learning.policies.textbook import TextbookPolicy, TextbookSettings
from nccl_tuner.vocabulary import ACTIONS

__all__ = ["POLICIES", "SETTINGS", "DefaultSettings", "Policy", "PolicySettings", "create", "dump", "load", "version"]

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

REVISION = 1
"""Raise it when saved state keeps its fields but changes its meaning."""


def create(settings: PolicySettings, evidence: Evidence | None = None) -> Policy:
    """A new policy, which starts from what `evidence` shows."""
    policy: Policy = POLICIES[settings.name](settings=settings, evidence=evidence or {})
    policy.recall()
    return policy


def dump(policy: Policy) -> str:
    """The whole state as JSON. It is only a cache, good for as long as `version` stays the same."""
    return _adapter(type(policy)).dump_json(policy).decode()


def load(name: str, state: str) -> Policy:
    """Raises `ValueError` if the state cannot be read."""
    return _adapter(POLICIES[name]).validate_json(state)


@cache
def version(name: str) -> str:
    """Changes by itself with the list of actions, or with any field anywhere in the policy's state."""
    layout = [name, REVISION, *ACTIONS, *_field_names(POLICIES[name])]
    return hashlib.blake2b(json.dumps(layout).encode(), digest_size=8).hexdigest()


def _field_names(kind: Any) -> Iterator[str]:
    for argument in get_args(kind):
        yield from _field_names(argument)
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        for name, annotation in get_type_hints(kind).items():
            yield name
            yield from _field_names(annotation)


@cache
def _adapter(kind: type[Policy]) -> TypeAdapter[Policy]:
    return TypeAdapter(kind)
