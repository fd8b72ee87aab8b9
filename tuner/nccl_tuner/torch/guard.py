"""Watches the step's time, because a faster collective can slow the compute that overlaps it."""

import logging
import math
from collections import deque

TOLERANCE = 1.02
WINDOW = 4  # Epochs that must all be slow. One alone may be a trial.
FIRST_PAUSE = 4
REFRESH = 100  # Forced epochs after which the baseline is measured again.

logger = logging.getLogger("nccl-tuner")


class Guard:
    def __init__(self) -> None:
        self._baseline = math.inf
        self._forced: deque[float] = deque(maxlen=WINDOW)
        self._forced_epochs = 0
        self._pause, self._next_pause = 0, FIRST_PAUSE

    def allows_forcing(self, step_seconds: float, forced: bool) -> bool:
        """Take in this epoch's step time, and say whether the next may force any action.

        Slow epochs get one epoch on `default`. If that is no faster, the job itself had slowed.
        """
        if forced:
            self._forced.append(step_seconds)
            self._forced_epochs += 1
            if len(self._forced) == WINDOW and max(self._forced) <= TOLERANCE * self._baseline:
                self._next_pause = FIRST_PAUSE
            return not self._slow() and self._forced_epochs < REFRESH

        self._baseline, self._forced_epochs = step_seconds, 0
        if self._slow():
            self._pause, self._next_pause = self._next_pause, 2 * self._next_pause
            slower = 100 * (min(self._forced) / step_seconds - 1)
            logger.info("steps were %.0f%% slower when tuned: running default for %d epochs", slower, self._pause)
        self._forced.clear()
        self._pause = max(self._pause - 1, 0)
        return not self._pause

    def _slow(self) -> bool:
        return len(self._forced) == WINDOW and min(self._forced) > TOLERANCE * self._baseline
