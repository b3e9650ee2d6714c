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
from quantize_tool.decoding.writer import Writer
from quantize_tool.graph.architecture import scoring_batch_size
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.conversion import build
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, float_view
from quantize_tool.graph.plan import Plan
from quantize_tool.hub.folder import PretrainedFolder
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.inputs import Split
from quantize_tool.job.sources import Sources
from quantize_tool.lowering.translation import Translator
from quantize_tool.outputs.exporting import trial_size
from quantize_tool.support.batches import Batch, Data
from quantize_tool.targets.target import Target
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
    #: For a model that generates, if its data are texts or recordings.
    writer: Writer[Any] | None = None
    #: The folder that was asked for.
    folder: PretrainedFolder | None = None
    #: The files with a cache: those of `folder`, or else some that only serve to score.
    generating: GeneratingFiles | None = None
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

    @property
    def shipped(self) -> GeneratingFiles | None:
        """The files with a cache, if the user gets them."""
        return self.folder.generating if self.folder else None

    def trial_size(self, model: QuantizedModel, target: Target, validates: bool) -> int:
        """The most bytes that the files under a size limit will take, once the model is fitted."""
        if self.shipped:
            return self.shipped.trial_size(model, target, validates)
        own = trial_size(model, self.example, target, self.translator, validates)
        return max(own, self.folder.trial_size(model, target) if self.folder else 0)

    def feeder(self, data: Data) -> Feeder:
        reference = self.reference
        return Feeder(reference, data, self.sources.batch_size or scoring_batch_size(reference))

    def rows(self, split: Split) -> Data | None:
        """Of long texts, `data` gives only the start, which keeps fitting affordable."""
        is_cut = split == Split.TRAINING and split in self.data
        return self.data[split].data if is_cut else self.whole_rows(split)

    def whole_rows(self, split: Split) -> Data | None:
        return inputs.for_scoring(self.data[split]) if split in self.data else None
