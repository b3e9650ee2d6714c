"""What every stage of a run is handed: the clock, the store, the listener and the rank."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

from quantize_tool.run import distributed
from quantize_tool.run.pace import Pace
from quantize_tool.run.store import Store
from quantize_tool.support.errors import BudgetMissed
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option


class Stage(Enum):
    """A part of a run that must leave time for those after it."""

    SYNTHESIS = auto()
    WEIGHING_LAYERS = auto()
    WEIGHING_BEFORE_CALIBRATION = auto()
    CHOOSING_ACTIVATIONS = auto()
    TRYING_SIZES = auto()
    ROUND_BEFORE_THE_LAST = auto()
    FIT_BEFORE_SHORT_TUNING = auto()
    FIT_BEFORE_LONG_TUNING = auto()
    READING_ROWS = auto()


#: The share that a stage may take of the time that is left when it starts.
TIME_SHARES = {
    Stage.SYNTHESIS: 0.4,
    Stage.WEIGHING_LAYERS: 0.55,
    Stage.WEIGHING_BEFORE_CALIBRATION: 0.25,
    Stage.CHOOSING_ACTIVATIONS: 0.25,
    Stage.TRYING_SIZES: 0.2,
    Stage.ROUND_BEFORE_THE_LAST: 0.55,
    Stage.FIT_BEFORE_SHORT_TUNING: 0.7,
    Stage.FIT_BEFORE_LONG_TUNING: 0.3,
    Stage.READING_ROWS: 0.1,
}


@dataclass(frozen=True)
class Run:
    """By default it is silent, saves nothing and has no time limit."""

    listener: Listener = field(default_factory=Listener)
    store: Store = field(default_factory=Store)
    #: On the clock of `time.monotonic`.
    deadline: float = math.inf

    @property
    def is_first_process(self) -> bool:
        """Under torchrun, only this one writes files."""
        return distributed.rank() == 0

    @property
    def has_time_limit(self) -> bool:
        return self.deadline < math.inf

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def is_late_anywhere(self) -> bool:
        """`is_late` for a decision that all processes must share. All must call it."""
        return bool(distributed.largest([self.is_late])[0])

    def for_stage(self, stage: Stage) -> "Run":
        """The same run, with the deadline of a stage that starts now."""
        now = time.monotonic()
        return replace(self, deadline=now + TIME_SHARES[stage] * (self.deadline - now))

    def sparing(self, seconds: float) -> "Run":
        """The same run, with so much time kept free at its end."""
        return replace(self, deadline=self.deadline - seconds)

    def pace(self, steps: int) -> Pace:
        """For so many steps that start now, each of which walks some batches."""
        return Pace(steps, self.deadline)

    @contextmanager
    def saving_state(self, folder: Path) -> Iterator["Run"]:
        """The same run with a store. What it saves stays if the block stops, to be resumed."""
        store = Store(folder)
        try:
            yield replace(self, store=store)
        except BaseException as error:
            store.remove(keep_work=not isinstance(error, BudgetMissed))
            if isinstance(error, KeyboardInterrupt) and folder.exists():
                self.listener.note(
                    f"The same command with {Option('resume', True)} goes on from here."
                )
            raise
        store.remove()
