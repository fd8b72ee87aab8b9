"""Rank 0's part: from the ranks' reports and the service's decisions, the plan for the next epoch."""

import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nccl_tuner.client import Request, Reward
from nccl_tuner.context import locate
from nccl_tuner.plugin.live import Cell
from nccl_tuner.torch.adviser import Advice, Adviser, Questions
from nccl_tuner.torch.epoch import GRACE_STEPS, SHORTEST_EPOCH, Lease, Plan, Report, Timetable
from nccl_tuner.torch.guard import Guard
from nccl_tuner.torch.survey import Family, Shape, Surveyor, typical_time
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Outcome
from nccl_tuner.workload import Workload

EPOCH_SECONDS = 5.0
PLANNING_SHARE = 2e-4  # With many ranks, epochs grow until planning takes no more than this share of them.
LONGEST_EPOCH = 10_000
LEASE_EPOCHS = 4
SPARE_BYTES = 2 * 2**30  # An algorithm's first use allocates its buffers, after PyTorch's cache has grown.
OFFER_EPOCHS = 3  # How long each algorithm that is not connected is on offer, before the next has its turn.
EPOCHS_TO_LOAD = 3

Place = tuple[Workload, Cell]

logger = logging.getLogger("nccl-tuner")


@dataclass(frozen=True)
class Options:
    name: str
    fingerprint: Mapping[str, str]
    shadow: bool
    epoch_steps: int | None


class Newcomer(NamedTuple):
    """The one algorithm that may be connected next, and for which communicators."""

    workload: Workload
    algorithm: Algorithm


class Leader:
    def __init__(self, options: Options, adviser: Adviser) -> None:
        self._options, self._adviser = options, adviser
        self._surveyor, self._guard = Surveyor(), Guard()
        self._plan = Plan(epoch=0, steps=SHORTEST_EPOCH, leases={})
        self._running: dict[Place, Advice] = {}
        self._times: dict[Place, dict[Action, float]] = defaultdict(dict)
        """The latest time of each action, moved to the bucket's power of two."""
        self._newcomer: Newcomer | None = None
        self._loaded: set[int] = set()
        self._outcomes, self._blind = Counter[bool](), False

    def plan(self, reports: list[Report]) -> Plan:
        started = time.thread_time()
        families = {self._workload(shape, reports): family for shape, family in self._surveyor.survey(reports).items()}
        rewards = list(self._rewards(families))
        step_seconds = statistics.median(report.step_seconds for report in reports)
        forced = any(lease.table for lease in self._plan.leases.values())
        if objection := next(self._objections(reports), None):
            logger.warning("standing down: %s", objection)
        if not self._blind and any(c.captured or c.sends_to_self for r in reports for c in r.communicators):
            self._blind = True
            logger.warning("no longer measuring: NCCL cannot time kernels safely beside CUDA graphs or all-to-alls")

        tables, questions = {}, {}
        if not objection and self._guard.allows_forcing(step_seconds, forced):
            spare = all(report.free_bytes >= SPARE_BYTES for report in reports)
            self._newcomer = self._newcomer if spare else None
            rewards += self._follow(self._adviser.collect(), families)
            tables = {workload: self._table(workload, family) for workload, family in families.items()}
            self._newcomer = self._next_newcomer(families) if spare else None
            questions = {w: requests for w, family in families.items() if (requests := self._requests(w, family))}

        seconds = max(EPOCH_SECONDS, (time.thread_time() - started) / PLANNING_SHARE)
        steps = self._options.epoch_steps or min(max(round(seconds / step_seconds), SHORTEST_EPOCH), LONGEST_EPOCH)
        lead = Timetable.of(self._plan.steps).meeting + GRACE_STEPS  # The steps until this plan is in force.
        self._adviser.submit(rewards, Questions(reports[0].step + lead + steps, questions))
        leases = dict(self._leases(families, tables, lead, steps))
        self._plan = Plan(self._plan.epoch + 1, steps, leases, bool(objection))
        return self._plan

    def close(self) -> None:
        self._adviser.close(map(_not_applied, [*self._running.values(), *self._adviser.collect()]))
        logger.info("%s", self._summary())

    def _workload(self, shape: Shape, reports: Sequence[Report]) -> Workload:
        hardware = {key: ", ".join(sorted({r.hardware.get(key, "") for r in reports})) for key in reports[0].hardware}
        fingerprint = {**hardware, "layout": shape.layout, **self._options.fingerprint}
        return Workload(self._options.name, shape.nodes, shape.ranks, fingerprint)

    def _objections(self, reports: Sequence[Report]) -> Iterator[str]:
        self._loaded.update(rank for rank, report in enumerate(reports) if report.communicators)
        for rank, report in enumerate(reports):
            if report.objection:
                yield f"on rank {rank}, {report.objection}"
            if rank not in self._loaded and self._plan.epoch + 1 >= EPOCHS_TO_LOAD:
                yield f"on rank {rank}, NCCL has not loaded the plugin (NCCL_DEBUG=INFO says why)"

    def _rewards(self, families: Mapping[Workload, Family]) -> Iterator[Reward]:
        """Only what was seen to run, under this epoch's table, earns a reward."""
        running, self._running = self._running, {}
        for (workload, cell), advice in running.items():
            action, samples = advice.decision.action, families.get(workload, Family()).samples.get(cell, [])
            ran = [s for s in samples if s.epoch == self._plan.epoch and action in (s.action, Action.DEFAULT)]
            self._outcomes[bool(ran)] += 1
            if ran:
                self._times[workload, cell][action] = typical_time(ran, 2 ** cell[1])
                yield Reward(advice.decision.id, time_us=typical_time(ran, advice.request.size_bytes))
            else:
                yield _not_applied(advice)
        for workload, family in families.items():
            for cell, samples in family.samples.items():
                if unforced := [sample for sample in samples if not sample.epoch]:
                    self._times[workload, cell][Action.DEFAULT] = typical_time(unforced, 2 ** cell[1])

    def _follow(self, arrived: list[Advice], families: Mapping[Workload, Family]) -> Iterator[Reward]:
        """Take up the newest decision for each cell, if it is still allowed, and give back the others."""
        for advice in reversed(arrived):
            workload, request = advice.workload, advice.request
            family, cell = (
                families.get(workload, Family()),
                (Collective(request.collective), locate(request.size_bytes)[0]),
            )
            if (
                advice.decision.action in self._allowed(workload, family, cell)
                and (workload, cell) not in self._running
            ):
                self._running[workload, cell] = advice
            else:
                yield _not_applied(advice)

    def _table(self, workload: Workload, family: Family) -> dict[Cell, Action]:
        """Without a decision a cell runs its fastest action so far, so that a trial does not last a whole outage."""
        table = {}
        for cell in family.offered:
            if advice := self._running.get((workload, cell)):
                table[cell] = advice.decision.action
            elif times := self._times.get((workload, cell)):
                allowed = self._allowed(workload, family, cell)
                table[cell] = min(allowed, key=lambda action: times.get(action, math.inf))
        return {cell: action for cell, action in table.items() if action is not Action.DEFAULT}

    def _allowed(self, workload: Workload, family: Family, cell: Cell) -> list[Action]:
        pairs = sorted(family.offered.get(cell, ())) if not self._options.shadow else []
        usable = (p for p in pairs if p.algorithm in family.connected or (workload, p.algorithm) == self._newcomer)
        return [Action.DEFAULT, *usable]

    def _next_newcomer(self, families: Mapping[Workload, Family]) -> Newcomer | None:
        waiting = [
            Newcomer(workload, algorithm)
            for workload, family in families.items()
            for algorithm in Algorithm
            if algorithm not in family.connected
            and any(pair.algorithm is algorithm for cell in family.samples for pair in family.offered[cell])
        ]
        return waiting[self._plan.epoch // OFFER_EPOCHS % len(waiting)] if waiting else None

    def _requests(self, workload: Workload, family: Family) -> list[Request]:
        """Only for cells that can be measured. One that is only ever called in groups would never earn a reward."""
        return [
            Request(
                cell[0], statistics.median_low(s.size_bytes for s in samples), self._allowed(workload, family, cell)
            )
            for cell, samples in family.samples.items()
        ]

    def _leases(
        self,
        families: Mapping[Workload, Family],
        tables: Mapping[Workload, Mapping[Cell, Action]],
        lead: int,
        steps: int,
    ) -> Iterator[tuple[int, Lease]]:
        """A lease starts a little after the step that installs it, in case some rank has run a few calls ahead."""
        for id_, calls in self._surveyor.strays.items():
            # If its ranks number their calls differently, even a lapse would split them. So it keeps what it has.
            if (lease := self._plan.leases.get(id_)) and calls < lease.calls.stop - len(lease.calls) / 2:
                yield id_, lease._replace(calls=range(lease.calls.start, 2**63))
        for workload, family in families.items():
            for id_, (calls, per_step) in family.paces.items():
                start = calls + math.ceil(lead * per_step)
                yield (
                    id_,
                    Lease(range(start, start + math.ceil(LEASE_EPOCHS * steps * per_step)), tables.get(workload, {})),
                )

    def _summary(self) -> str:
        if not self._times:
            cause = (
                "no collective could be timed" if self._loaded else "NCCL had not loaded the plugin, or was not in use"
            )
            return f"nothing was tuned: by the end of epoch {self._plan.epoch}, {cause}"
        gains = sorted(
            (times[Action.DEFAULT] / time_us - 1, cell, workload.ranks, action)
            for (workload, cell), times in self._times.items()
            for time_us, action in [min((time_us, action) for action, time_us in times.items())]
            if Action.DEFAULT in times and action is not Action.DEFAULT
        )
        lines = [
            f"{self._plan.epoch} epochs, {len(self._times)} sizes measured, {self._outcomes[True]} decisions rewarded "
            f"and {self._outcomes[False]} not applied. For intervals, see `nccl-tuner status`."
        ]
        lines += [
            f"  {collective} near {2**bucket} bytes on {ranks} ranks: {action} last ran {gain:.0%} faster than default"
            for gain, (collective, bucket), ranks, action in reversed(gains[-5:])
        ]
        return "\n".join(lines)


def _not_applied(advice: Advice) -> Reward:
    return Reward(advice.decision.id, outcome=Outcome.NOT_APPLIED)
