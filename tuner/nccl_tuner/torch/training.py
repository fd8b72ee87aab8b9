"""The object that a training loop holds."""

import atexit
import logging
import os
import statistics
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from nccl_tuner.client import Client
from nccl_tuner.errors import InvalidInputError, LostRankError, UnavailableError
from nccl_tuner.plugin.live import Communicator, Plugin
from nccl_tuner.torch import objections, pytorch
from nccl_tuner.torch.adviser import Adviser
from nccl_tuner.torch.epoch import SHORTEST_EPOCH, Plan, Report, Timetable
from nccl_tuner.torch.leader import LONGEST_EPOCH, Leader, Options
from nccl_tuner.torch.meetings import Meetings
from nccl_tuner.torch.vote import Electorate

PATIENCE_SECONDS = 10.0

logger = logging.getLogger("nccl-tuner")


class Hook(Joinable):  # type: ignore[misc]
    """Tunes a job's NCCL collectives while it trains.

    Create it on every rank before the process group, and call `step()` on every rank after each training step.
    `name` says what kind of job this is: jobs of one name share what is learned on equal hardware, and
    `fingerprint` adds to what must be equal. With `shadow`, it measures and changes nothing. An epoch lasts about
    five seconds, unless `epoch_steps` says otherwise. The last three arguments are those of `init_process_group`.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str | None = None,
        shadow: bool = False,
        fingerprint: Mapping[str, str] | None = None,
        epoch_steps: int | None = None,
        init_method: str = "env://",
        rank: int = -1,
        world_size: int = -1,
    ) -> None:
        super().__init__()
        if epoch_steps is not None and not SHORTEST_EPOCH <= epoch_steps <= LONGEST_EPOCH:
            raise InvalidInputError(f"epoch_steps must be from {SHORTEST_EPOCH} to {LONGEST_EPOCH}, not {epoch_steps}")
        client = Client(url)
        _show_logs()
        self.active = False
        """Whether the ranks are still meeting. Once it is false, `step()` does nothing."""
        self._open, self._shadow, self._rank = False, shadow, 0
        self._first_joinable: Any = None
        pytorch.enter_every_join(self, lambda first: setattr(self, "_first_joinable", first))
        try:
            objection = self._agree(init_method, rank, world_size)
        except (ValueError, RuntimeError) as error:
            objection = f"the ranks could not find each other: {error}"
        if objection:
            if self._rank == 0:
                logger.warning("standing down: %s", objection)
            return

        os.environ.update(dict.fromkeys(objections.VARIABLES.values(), str(self._plugin.path)))
        self._plugin.go_live()
        pytorch.announce_captures(self._plugin.capture)
        pytorch.announce_estimates(self._plugin.estimate)
        options = Options(name, {key: str(value) for key, value in (fingerprint or {}).items()}, shadow, epoch_steps)
        self._leader = Leader(options, Adviser(client)) if self._rank == 0 else None
        self._meetings.start(self._leader.plan if self._leader else None)
        self._pending: tuple[list[Communicator], Future[Plan | None]] | None = None
        self._step, self._clock = 0, list[float]()
        self._script = self._epochs()
        self._resume_at = next(self._script)
        self._open = self.active = True
        atexit.register(self._close, PATIENCE_SECONDS)

    def step(self) -> None:
        """Call once per optimiser step. It raises `LostRankError` only if a rank is lost in the midst of a switch."""
        if self._join_config.is_first_joinable:
            Join.notify_join_context(self)
        self._advance()

    def close(self) -> None:
        """End tuning on every rank, and log a summary. Other ranks may go on training. It also runs at exit."""
        self._close(None)

    def __enter__(self) -> "Hook":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close(PATIENCE_SECONDS if failure else None)

    def join_hook(self, **_: object) -> JoinHook:
        hook = JoinHook()
        hook.main_hook = self._follow
        return hook

    @property
    def join_process_group(self) -> Any:
        return self._first_joinable.join_process_group if self._first_joinable else dist.group.WORLD

    @property
    def join_device(self) -> torch.device:
        return torch.device("cuda" if "nccl" in dist.get_backend(self.join_process_group) else "cpu")

    def _agree(self, init_method: str, rank: int, world_size: int) -> str | None:
        """Why no rank will be tuned, if there is a reason. A process loads its tuner once, so this comes first."""
        self._electorate = electorate = Electorate(init_method, rank, world_size)
        self._rank = electorate.rank
        try:
            self._plugin = Plugin()
            objection = next(objections.before_nccl(self._plugin.path), None)
        except (UnavailableError, OSError) as error:
            objection = str(error)
        if verdict := electorate.veto("settings", objection, terms=f"shadow={self._shadow}"):
            return verdict
        try:
            self._meetings = Meetings(electorate)
        except RuntimeError as error:
            objection = f"gloo could not connect (GLOO_SOCKET_IFNAME may help): {error}"
        return electorate.veto("gloo", objection)

    def _follow(self) -> None:
        """A joined rank's part in another's iteration. Under DDP's `no_sync`, that iteration has no step."""
        if getattr(self._first_joinable, "require_forward_param_sync", True):
            self._advance()

    def _advance(self) -> None:
        if self.active:
            self._plugin.step()
            self._clock.append(time.perf_counter())
            self._step += 1
            if self._step == self._resume_at:
                self._resume_at += next(self._script, 0)

    def _epochs(self) -> Iterator[int]:
        """The life of a rank. Each `yield` lets that many steps pass."""
        steps = SHORTEST_EPOCH
        while True:
            timetable = Timetable.of(steps)
            self._clock.clear()
            yield timetable.settling
            self._plugin.sample(True)
            yield timetable.sampling
            self._plugin.sample(False)
            yield timetable.draining
            report = self._report()
            self._pending = report.communicators, self._meetings.attend(report)
            yield timetable.meeting
            if not wait([self._pending[1]], PATIENCE_SECONDS).done:
                logger.warning("tuning has stopped, because some rank has not called step() as often as this one")
                self._meetings.leave()
            if (plan := self._install()) is None or plan.last:
                self.active = False
                self._meetings.leave(timeout=0)
                return
            steps = plan.steps

    def _report(self) -> Report:
        return Report(
            step=self._step,
            step_seconds=statistics.median(after - before for before, after in pairwise(self._clock)),
            objection=next(objections.at_any_time(), None),
            hardware=pytorch.hardware(),
            free_bytes=pytorch.free_bytes(),
            communicators=self._plugin.communicators(),
            samples=self._plugin.samples(),
        )

    def _install(self) -> Plan | None:
        """Install what the last meeting agreed, if anything."""
        pending, self._pending = self._pending, None
        if pending is None or not pending[1].done():
            return None
        try:
            if not (plan := pending[1].result()) or not self._meetings.claim():
                return None
        except LostRankError:
            self.active = False
            if self._shadow:  # Every table is empty, so there is nothing to disagree on.
                return None
            raise
        for communicator in pending[0]:
            if lease := plan.leases.get(communicator.id):
                self._plugin.install(communicator.serial, plan.epoch, lease.calls, lease.table)
        return plan

    def _close(self, timeout: float | None) -> None:
        """Tables are left to lapse. Clearing them here, at a step of this rank's own, would split the ranks."""
        if not self._open:
            return
        self._open = self.active = False
        self._plugin.sample(False)
        self._meetings.leave(timeout)
        if self._leader:
            self._leader.close()
        self._install()


def _show_logs() -> None:
    """Standing down and the summary must be seen, also in a script that never set up logging."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("nccl-tuner: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
