"""Load what a command works on: the model, its data, and an example of its inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from quantize_tool import inputs
from quantize_tool.api.shapes import (
    example_from_flags,
    infer_example,
    parse_shape,
)
from quantize_tool.api.task_choice import settle_task
from quantize_tool.capture.capture import Capture, capture
from quantize_tool.graph.model import QuantizedModel, float_view
from quantize_tool.support.batches import Batch, Data, in_order
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.guessing import Hints
from quantize_tool.tasks.task import Task

_EXAMPLE_ROWS = 8
DataRole = Literal["--data", "--val-data", "--eval-data"]
_SPLITS: dict[DataRole, inputs.Split] = {
    "--data": "train",
    "--val-data": "val",
    "--eval-data": "test",
}


@dataclass(frozen=True)
class Sources:
    """The flags that say where the model and the data come from."""

    model: str
    definition: str | None = None
    model_arguments: Sequence[str] = ()
    trust: bool = False
    input_shapes: Sequence[str] = ()
    data: dict[DataRole, str | None] = field(default_factory=dict)
    resize: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    max_length: int = 128
    label_column: str | None = None
    text_column: str | None = None
    batch_size: int | None = None
    task: str | None = None

    def model_source(self) -> inputs.ModelSource:
        arguments = inputs.parse_model_arguments(self.model_arguments)
        return inputs.ModelSource(self.model, self.definition, arguments)


@dataclass
class Job:
    """A captured float model with its data, whose labels are checked against its output."""

    sources: Sources
    loaded: inputs.LoadedModel
    captured: Capture
    state: dict[str, torch.Tensor]
    example: Batch
    data: dict[DataRole, inputs.LoadedData]
    metadata: dict[str, Any]
    #: None if the model has no floating-point output.
    task: Task | None = None
    #: The same task, with what only --eval-data showed of it, which must not shape the model.
    scoring_task: Task | None = None

    @property
    def reference(self) -> QuantizedModel:
        return float_view(self.captured, self.state)

    @property
    def files(self) -> list[Path]:
        return [*self.loaded.files, *(file for data in self.data.values() for file in data.files)]

    def rows(self, role: DataRole) -> Data | None:
        return self.data[role].data if role in self.data else None


def open_job(
    sources: Sources, loaded: inputs.LoadedModel, listener: Listener, trainable: bool = True
) -> Job:
    preprocessing = inputs.merge_preprocessing(
        loaded.preprocessing, sources.resize, sources.mean, sources.std
    )
    if sources.input_shapes and preprocessing and preprocessing.size and not sources.resize:
        *_, height, width = (0, *parse_shape(sources.input_shapes[0])[0])
        preprocessing = replace(preprocessing, size=(height, width))
    options = replace(_data_options(sources, loaded), preprocessing=preprocessing)
    data: dict[DataRole, inputs.LoadedData] = {}
    for role, spec in sources.data.items():
        if spec is not None:
            options = replace(options, split=_SPLITS[role])
            data[role] = inputs.load_data(spec, options, trust=sources.trust, notify=listener.note)
            options = options.after(data[role])
            preprocessing = data[role].preprocessing or preprocessing
    with own_randomness(0):
        example = _example(sources, loaded, data, options.required_inputs, listener)
        captured, state = capture(loaded.module, example, trainable)
        metadata = {
            "source": asdict(_absolute(sources.model_source())),
            "class_names": options.class_names,
            "preprocessing": preprocessing and preprocessing.metadata(),
        }
        job = Job(sources, loaded, captured, state, example, data, metadata)
        named = {f"{role} {sources.data[role]}": found for role, found in data.items()}
        hints = Hints(sources.task, loaded.task_hint, loaded.sentence_head)
        job.task, job.scoring_task = settle_task(job.reference, example, named, hints)
    return job


def _absolute(source: inputs.ModelSource) -> inputs.ModelSource:
    """So that a checkpoint finds its model from any folder."""

    def resolved(path: str) -> str:
        return str(Path(path).resolve()) if Path(path).exists() else path

    file, colon, name = (source.definition or "").rpartition(":")
    definition = f"{resolved(file)}:{name}" if colon and file.endswith(".py") else source.definition
    return replace(source, path=resolved(source.path), definition=definition)


def _data_options(sources: Sources, loaded: inputs.LoadedModel) -> inputs.DataOptions:
    shape, dtype = parse_shape(sources.input_shapes[0]) if sources.input_shapes else (None, None)
    return replace(
        inputs.options_for(loaded, shape and shape[1:], dtype),
        max_length=sources.max_length,
        label_column=sources.label_column,
        text_column=sources.text_column,
        batch_size=sources.batch_size or inputs.DataOptions.batch_size,
        task=sources.task or loaded.task_hint,
    )


def _example(
    sources: Sources,
    loaded: inputs.LoadedModel,
    data: dict[DataRole, inputs.LoadedData],
    input_count: int,
    listener: Listener,
) -> Batch:
    for role, found in data.items():
        batch = next(in_order(found.data, _EXAMPLE_ROWS, input_count), None)
        if batch is None:
            raise InputError(f"{role} {sources.data[role]} has no rows. Check the file.")
        batch = batch.select(slice(_EXAMPLE_ROWS))
        if role == "--eval-data":
            # The example sets activation ranges, and rows kept for scoring must shape nothing.
            return Batch(
                tuple(map(_look_alike, batch.args)),
                {n: _look_alike(x) for n, x in batch.kwargs.items()},
            )
        return batch
    if sources.input_shapes:
        return Batch(example_from_flags(loaded.module, sources.input_shapes))
    if loaded.example is not None:
        return loaded.example
    example = infer_example(loaded.module)
    shape = ",".join(map(str, (1, *example.shape[1:])))
    listener.note(f"Inferred the input shape {shape}. If your inputs differ, give --input-shape.")
    return Batch((example,))


def _look_alike(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x) if x.is_floating_point() and x.isfinite().all() else x
