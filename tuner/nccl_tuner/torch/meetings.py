"""The thread on which a rank meets the others, over gloo, while training goes on."""

import logging
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nccl_tuner.errors import LostRankError
from nccl_tuner.torch.epoch import Plan, Report
from nccl_tuner.torch.vote import TIMEOUT, Electorate

ROLL_CALL_SECONDS = 2.0

Planner = Callable[[list[Report]], Plan]

logger = logging.getLogger("nccl-tuner")


class Meetings:
    """A roll call is held whenever a rank has a report, and every few seconds in any case.

    So no rank's thread waits long for another's training loop, and a rank that leaves is soon heard by all.
    A plan needs every rank's report, so a failure before this rank has sent its own can be met by stopping.
    """

    def __init__(self, electorate: Electorate) -> None:
        self._rank, self._world_size = electorate.rank, electorate.world_size
        store = dist.PrefixStore("gloo", electorate.store)
        patience = timedelta(seconds=30 + self._world_size / 10)  # To connect. The ranks have only just voted.
        self._group = dist.ProcessGroupGloo(store, self._rank, self._world_size, patience)
        self._news = threading.Condition()
        self._waiting: tuple[Report, Future[Plan | None]] | None = None
        self._leaving = self._over = self._claimed = False
        self._verdict: Future[bool] | None = None
        """Once some rank has left: whether the last plan stands."""

    def start(self, planner: Planner | None) -> None:
        """Rank 0 gives the planner."""
        self._thread = threading.Thread(target=self._run, args=(planner,), name="nccl-tuner-meetings", daemon=True)
        self._thread.start()

    def attend(self, report: Report) -> Future[Plan | None]:
        """The plan that every rank gets, or None if the meetings have ended and no rank gets one."""
        outcome: Future[Plan | None] = Future()
        with self._news:
            if self._over:
                outcome.set_result(None)
            else:
                self._waiting = report, outcome
                self._news.notify()
        return outcome

    def claim(self) -> bool:
        """Whether to install the last plan. If a rank leaves before any has done so, none does."""
        with self._news:
            if (verdict := self._verdict) is None:
                self._claimed = True
        return verdict is None or verdict.result()

    def leave(self, timeout: float | None = None) -> None:
        """End the meetings for all ranks."""
        with self._news:
            self._leaving = True
            self._news.notify()
        self._thread.join(timeout)

    def _run(self, planner: Planner | None) -> None:
        try:
            while self._meet(planner):
                pass
        except RuntimeError as error:
            if self._rank == 0:
                logger.warning("tuning has stopped, because a rank cannot be reached: %s", error)
        finally:
            with self._news:
                self._over = True
                if self._waiting:
                    self._waiting[1].set_result(None)
            del self._group  # This closes its sockets, so that no other rank waits for this one.

    def _meet(self, planner: Planner | None) -> bool:
        """Call the roll, and meet if all are ready. Returns whether there will be more meetings."""
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._leaving, ROLL_CALL_SECONDS)
            waiting = self._waiting
        report = pickle.dumps(waiting[0]) if waiting else b""
        leaving, absent, longest = self._largest(self._leaving, not waiting, len(report))
        if leaving:
            self._wind_up()
        if leaving or absent or not waiting:
            return not leaving

        with self._news:
            self._waiting, self._claimed = None, False
        try:
            reports = self._gather(report.ljust(longest))
            plan = self._broadcast(_plan(planner, reports) if planner else None)
        except Exception as error:
            waiting[1].set_exception(LostRankError(f"a meeting of the ranks broke off: {error}"))
            return False
        waiting[1].set_result(plan)
        return plan is not None

    def _wind_up(self) -> None:
        """The rank that left will not reach the step at which the others would install the last plan."""
        with self._news:
            self._verdict = verdict = Future[bool]()
        try:
            verdict.set_result(bool(self._largest(self._claimed)[0]))
        except RuntimeError as error:
            verdict.set_exception(LostRankError(f"a meeting of the ranks broke off: {error}"))

    def _largest(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        options = _patient(dist.AllreduceOptions())
        options.reduceOp = dist.ReduceOp.MAX
        self._group.allreduce([tensor], options).wait()
        largest: list[int] = tensor.tolist()
        return largest

    def _gather(self, report: bytes) -> list[bytearray]:
        reports = [bytearray(len(report)) for _ in range(self._world_size if self._rank == 0 else 0)]
        outputs = [[_tensor(buffer) for buffer in reports]] if reports else []
        self._group.gather(outputs, [_tensor(bytearray(report))], _patient(dist.GatherOptions())).wait()
        return reports

    def _broadcast(self, plan: Plan | None) -> Plan | None:
        message = pickle.dumps(plan) if self._rank == 0 else b""
        buffer = bytearray(message.ljust(self._largest(len(message))[0]))
        self._group.broadcast([_tensor(buffer)], _patient(dist.BroadcastOptions())).wait()
        received: Plan | None = pickle.loads(buffer)
        return received


def _plan(planner: Planner, reports: list[bytearray]) -> Plan | None:
    try:
        return planner([pickle.loads(report) for report in reports])
    except Exception:
        logger.exception("tuning has stopped, because of a fault in nccl-tuner")
        return None


def _patient(options: Any) -> Any:
    options.timeout = TIMEOUT
    return options


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
