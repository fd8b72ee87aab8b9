"""What every policy has in common."""

import math
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, zip_longest
from operator import methodcaller
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, GetPydanticSchema
from pydantic_core import core_schema

from nccl_tuner.context import Choice, Context, locate
from nccl_tuner.learning.evidence.imported import Sweep, take_in
from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.vocabulary import Action, Collective


def _saved_as_list(make: Callable[[list[Any]], object]) -> GetPydanticSchema:
    saved = core_schema.plain_serializer_function_ser_schema(methodcaller("tolist"))
    return GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(make, serialization=saved))


Stored = Annotated[Array, _saved_as_list(partial(np.array, dtype=float))]
Floats = Annotated[MutableSequence[float], _saved_as_list(partial(array, "d"))]
"""A quarter of the size of a list of floats, and quicker to index than a numpy array."""


class Settings(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


@dataclass(kw_only=True)
class Policy(ABC):
    """One workload's way of choosing actions, for every collective and size.

    A policy is a dataclass of plain data, with no clock or randomness of its own. Its state is a function of the
    order of `record` and `learn` calls alone, so a snapshot and the log after it restore it exactly. Rewards may
    come late, in any order, or never.
    """

    evidence: dict[Collective, Series] = field(default_factory=dict)

    @abstractmethod
    def probabilities(self, context: Context) -> Sequence[float]:
        """The chance of each action in the mask being the next decision."""

    @abstractmethod
    def preferences(self, context: Context) -> Sequence[float]:
        """How much each action in the mask is liked, on the policy's own scale."""

    def leader(self, context: Context) -> Action:
        """The action to run if there were nothing more to learn."""
        return context.mask[int(np.argmax(self.preferences(context)))]

    def decide(
        self, contexts: Sequence[Context], rng: np.random.Generator, imposed: Sequence[Action | None] = ()
    ) -> list[Choice]:
        """Draw and record one action per context, unless one is imposed.

        Each draw knows those before it, so a batch can share exploring.
        """
        choices = []
        for context, uniform, must in zip_longest(contexts, rng.random(len(contexts)).tolist(), imposed):
            probabilities = [float(a is must) for a in context.mask] if must else self.probabilities(context)
            cumulative = list(accumulate(probabilities))
            drawn = bisect_left(cumulative, (1 - uniform) * cumulative[-1])
            choice = Choice(context, context.mask[drawn], probabilities[drawn])
            self.record(choice)
            choices.append(choice)
        return choices

    def record(self, choice: Choice) -> None:
        """Note that a decision went out."""
        (collective, size_bytes, mask), action, _ = choice
        self.series(collective).record(*locate(size_bytes), mask, action)

    def learn(self, choice: Choice, time_us: float | None) -> None:
        """Take in a decision's time, or `None` if it will never have one."""
        if time_us is not None:
            self.series(choice.context.collective).measure(*locate(choice.context.size_bytes), choice.action, time_us)
            self.update(choice, time_us)

    def take_in(self, collective: Collective, sweep: Sweep) -> None:
        """Add imported times to the evidence. This is not in the log, so a snapshot must follow."""
        take_in(self.series(collective), sweep)

    def update(self, choice: Choice, time_us: float) -> None:  # noqa: B027
        """The policy's own learning rule, if it has one."""

    def series(self, collective: Collective) -> Series:
        if (series := self.evidence.get(collective)) is None:
            series = self.evidence[collective] = Series()
        return series


def softmax(preferences: Sequence[float]) -> list[float]:
    """For one short list, where numpy's overhead would be most of a decision's cost."""
    top = max(preferences)
    weights = [math.exp(preference - top) for preference in preferences]
    total = sum(weights)
    return [weight / total for weight in weights]
