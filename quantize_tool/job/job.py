"""A captured float model with its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.interface import ModelInterface
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.site import Site
from quantize_tool.graph.architecture import default_batch_size
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.conversion import build
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, float_view
from quantize_tool.graph.plan import Plan
from quantize_tool.inputs import Split
from quantize_tool.job.sources import Sources
from quantize_tool.lowering.translation import Translator
from quantize_tool.support.batches import Batch, Data
from quantize_tool.tasks.task import Task


@dataclass
class Job:
    """A captured float model with its data, whose labels are checked against its output."""

    sources: Sources
    loaded: inputs.LoadedModel
    captured: Capture
    state: dict[str, torch.Tensor]
    #: A Batch, or forward's arguments as the user gave them.
    example: Any
    data: dict[Split, inputs.LoadedData]
    metadata: dict[str, Any]
    #: None if the model has no floating-point output.
    task: Task | None = None
    #: The same task, with what only `eval_data` showed of it, which must not shape the model.
    scoring_task: Task | None = None
    #: Whether the rows of the final score also shape the model. `check_job` finds out.
    shares_rows: bool = False
    #: The target's.
    arithmetic: Arithmetic = Arithmetic.BYTES
    #: Shared by all of the job's exports.
    translator: Translator = field(default_factory=Translator)

    @property
    def interface(self) -> ModelInterface:
        return self.captured.interface

    @property
    def sites(self) -> Mapping[str, Site]:
        return self.captured.sites

    def converted(self, plan: Plan) -> QuantizedModel:
        """A new model with this plan, plainly rounded."""
        model = build(self.captured, self.state, plan, self.example_feed, self.arithmetic)
        model.quantization.metadata = self.metadata
        return model

    @property
    def reference(self) -> QuantizedModel:
        return float_view(self.captured, self.state)

    @property
    def example_feed(self) -> Feed:
        """The example under the model's flat input names."""
        return self.interface.signature.feed(self.example)

    @property
    def example_batch(self) -> Batch:
        return Batch(kwargs=self.example_feed)

    @property
    def files(self) -> list[Path]:
        files = [*self.loaded.files, *(file for data in self.data.values() for file in data.files)]
        return [*files, *filter(None, [inputs.class_file(self.sources.classes)])]

    def feeder(self, data: Data) -> Feeder:
        reference = self.reference
        return Feeder(reference, data, self.sources.batch_size or default_batch_size(reference))

    def rows(self, split: Split) -> Data | None:
        """Of long texts, `data` gives only the start, which keeps fitting affordable."""
        is_cut = split == Split.TRAINING and split in self.data
        return self.data[split].data if is_cut else self.whole_rows(split)

    def whole_rows(self, split: Split) -> Data | None:
        return inputs.for_scoring(self.data[split]) if split in self.data else None
