"""The batches of a fit, which the quantized and the float model walk in step."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, fx

from quantize_tool.fitting.paused_walks import MEMORY_BYTES, PausedWalks
from quantize_tool.fitting.residuals import shortcuts_first
from quantize_tool.graph.architecture import widest_input
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.walk import Walk
from quantize_tool.run.run import Run
from quantize_tool.support.batches import PADDING_MASK, FeedBatch

MOST_DISK_BYTES = 2e10
_ENOUGH_ROWS = 32


class Lockstep:
    """Both models' paused walks of the same batches. `layers` names the nodes that are fitted."""

    def __init__(
        self, model: QuantizedModel, reference: QuantizedModel, layers: Collection[str]
    ) -> None:
        def order(of: QuantizedModel) -> list[fx.Node]:
            trace = of.quantization.eval_graph.trace
            return shortcuts_first(trace, {n for n in trace.module.graph.nodes if n.name in layers})

        self.order = order(model)
        self.student = PausedWalks(model, self.order)
        self.teacher = PausedWalks(reference, order(reference))
        #: By batch.
        self.rows: list[int] = []
        self.masks: list[Tensor | None] = []
        #: How many of the batches are still walked.
        self.count = 0
        self._axes = model.quantization.interface.batch_axes
        self._distinct: set[int] = set()
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self._room = min(free / 2, MOST_DISK_BYTES) + MEMORY_BYTES
        # Each model holds about two tensors of four bytes a value for a paused row.
        self._most_rows = self._room / (16 * widest_input(model))

    def load(self, batches: Iterable[FeedBatch], run: Run) -> str | None:
        """Take batches until the room or the time is spent, and always the first.

        If any are left out, returns a note that says why.
        """
        for batch in batches:
            used = f"Calibration used {sum(self.rows):,} rows"
            if self.rows and sum(self.rows) >= self._most_rows:
                gigabytes = self._room / 1e9
                return f"{used}, as more would take over {gigabytes:.1f} GB of temporary files."
            if self.rows and run.is_late:
                return f"{used}, as the time limit left no time to read more."
            self._count_distinct(batch)
            self.student.add(batch.feed)
            self.teacher.add(batch.feed)
            self.rows.append(len(batch))
            self.masks.append(batch.feed.get(PADDING_MASK))
            self.count += 1
        return None

    def _count_distinct(self, batch: FeedBatch) -> None:
        if len(self._distinct) < _ENOUGH_ROWS:
            # Adding zero makes the two zeros one.
            parts = (
                (batch.feed[name].cpu().double() + 0.0).unbind(axis)
                for name, axis in self._axes.items()
            )
            rows = zip(*parts, strict=False)
            self._distinct |= {hash(tuple(x.numpy().tobytes() for x in row)) for row in rows}

    @property
    def are_too_alike(self) -> bool:
        return 0 < len(self._distinct) < _ENOUGH_ROWS

    @property
    def rows_walked(self) -> int:
        return sum(self.rows[: self.count])

    def twin(self, node: fx.Node) -> fx.Node:
        """The float model's node."""
        twin: fx.Node = self.teacher.nodes[node.name]
        return twin

    def paused_before(self, node: fx.Node) -> Iterator[tuple[Walk, Walk]]:
        """The student's and the teacher's walk of each batch. Exhaust it."""
        return zip(
            self.student.paused_before(node, self.count),
            self.teacher.paused_before(self.twin(node), self.count),
            strict=True,
        )
