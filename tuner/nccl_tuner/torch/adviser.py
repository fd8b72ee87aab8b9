"""The only thread that talks to the service. Nothing waits for it."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from nccl_tuner.client import Client, Decision, Request, Reward
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_BATCH
from nccl_tuner.workload import Workload

MOST_UNSENT = 16 * MAX_BATCH
FAREWELL_SECONDS = 2.0

logger = logging.getLogger("nccl-tuner")


class Advice(NamedTuple):
    workload: Workload
    request: Request
    decision: Decision


class Questions(NamedTuple):
    step: int
    """The first that the answers will govern. It goes into the key, so that the service's log shows what ran when."""
    requests: Mapping[Workload, list[Request]]


class Adviser:
    """Rewards are kept until the service takes them. Questions are not: the next epoch brings newer ones."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._news = threading.Condition()
        self._launch = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(8).hex()}"
        self._questions: Questions | None = None
        self._unsent: deque[Reward] = deque()
        self._advice: list[Advice] = []
        self._closing = self._failing = False
        self._thread = threading.Thread(target=self._run, name="nccl-tuner-adviser", daemon=True)
        self._thread.start()

    def submit(self, rewards: Iterable[Reward], questions: Questions) -> None:
        with self._news:
            self._unsent.extend(islice(rewards, max(MOST_UNSENT - len(self._unsent), 0)))
            self._questions = questions
            self._news.notify()

    def collect(self) -> list[Advice]:
        """Whatever has arrived."""
        with self._news:
            advice, self._advice = self._advice, []
        return advice

    def close(self, rewards: Iterable[Reward]) -> None:
        """Give the last rewards a moment to be sent."""
        with self._news:
            self._closing = True
            self.submit(rewards, Questions(0, {}))
        self._thread.join(FAREWELL_SECONDS)

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._news:
                while (questions := self._questions) is None:
                    self._news.wait()
                self._questions, closing = None, self._closing
            try:
                self._send_rewards()
                self._ask(questions)
            except Exception as error:  # Whatever answers at that address, the job goes on.
                if not self._failing:
                    logger.warning("running the fastest actions measured so far, until the service is back: %s", error)
                self._failing = True
        self._client.close()

    def _send_rewards(self) -> None:
        while self._unsent:
            with self._news:
                batch = list(islice(self._unsent, MAX_BATCH))
            try:
                self._client.reward_batch(batch)
            except InvalidInputError as error:
                logger.warning("the service refused %d rewards: %s", len(batch), error)
            with self._news:
                for _ in batch:
                    self._unsent.popleft()

    def _ask(self, questions: Questions) -> None:
        for workload, requests in questions.requests.items():
            decisions = self._client.decide_batch(workload, requests, key=f"{self._launch}/step-{questions.step}")
            with self._news:
                self._advice += [Advice(workload, *pair) for pair in zip(requests, decisions, strict=True)]
            if self._failing:
                logger.info("the service is back")
            self._failing = False
