"""How many batches a stage can still walk and end by its deadline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

#: A share of the time. Steps differ in cost, and a convolution network's first ones cost most.
_SLACK = 0.15
#: Fewer rows save next to nothing once they take this share of the time to solve for the codes.
_LEAST_WALKING = 0.25


class Pace:
    """The time that some steps take from now on. Walking grows with the rows; solving does not."""

    def __init__(self, steps: int, deadline: float) -> None:
        self._steps, self._deadline, self._started = steps, deadline, time.monotonic()
        self._done = 0
        #: Seconds, summed over the steps that are done.
        self._solving = self._walking = self._per_batch = 0.0

    def count_step(self, batches: int) -> None:
        walking = time.monotonic() - self._started - self._solving
        self._per_batch += (walking - self._walking) / batches
        self._done, self._walking = self._done + 1, walking

    @contextmanager
    def solving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._solving += time.monotonic() - started

    @property
    def is_behind(self) -> bool:
        share = self._done / self._steps + _SLACK
        return time.monotonic() > self._started + share * (self._deadline - self._started)

    def affordable(self, batches: int) -> int:
        """For the next step, after one that walked `batches`."""
        now = time.monotonic()
        if now > self._deadline:
            return 1
        if not (self._done and self.is_behind):
            return batches
        per_batch = max(self._per_batch / self._done, 1e-9)
        per_step = (self._deadline - now) / (self._steps - self._done)
        solving = self._solving / self._done
        walking = max(per_step - solving, _LEAST_WALKING * solving)
        # One dear step must not cost all the later ones their rows.
        return min(batches, max(int(walking / per_batch), batches // 2, 1))
