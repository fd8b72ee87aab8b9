"""Masks are stored as bits. Each database keeps its own list of which name a bit stands for, so that actions can be
added to the vocabulary in any place."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from sqlalchemy import Connection, insert, select

from nccl_tuner.vocabulary import ACTIONS, Action, Mask
from nccl_tuner_service.storage.schema import actions

_MASKS_CACHED = 1024


class ActionBits:
    def __init__(self, bit_by_name: Mapping[str, int]) -> None:
        self._bits = {action: bit_by_name[action] for action in ACTIONS if action in bit_by_name}
        self._actions = {bit: action for action, bit in self._bits.items()}
        self.pack_mask = lru_cache(_MASKS_CACHED)(self._pack_mask)
        self.unpack_mask = lru_cache(_MASKS_CACHED)(self._unpack_mask)

    def pack_each(self, listed: Iterable[Action]) -> bytes:
        return bytes(self._bits[action] for action in listed)

    def unpack_each(self, packed: bytes) -> tuple[Action, ...]:
        return tuple(self._actions[bit] for bit in packed)

    def _pack_mask(self, mask: Mask) -> int:
        return sum(1 << self._bits[action] for action in mask)

    def _unpack_mask(self, packed: int) -> Mask:
        return tuple(action for action, bit in self._bits.items() if packed & (1 << bit))


def read_action_bits(connection: Connection, add_new: bool) -> ActionBits:
    """With `add_new`, actions that the database has not heard of get the next free bits."""
    bit_by_name = {row.name: row.bit for row in connection.execute(select(actions))}
    for action in ACTIONS:
        if add_new and action not in bit_by_name:
            bit_by_name[action] = len(bit_by_name)
            connection.execute(insert(actions), {"name": str(action), "bit": bit_by_name[action]})
    return ActionBits(bit_by_name)
