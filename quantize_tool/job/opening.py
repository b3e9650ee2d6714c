"""Load what a command works on: the model, its data, and an example of its inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture, capture
from quantize_tool.capture.copying import private_copy
from quantize_tool.capture.layout import as_model_takes
from quantize_tool.capture.signature import split_example
from quantize_tool.capture.structure import map_leaves, tensors_in
from quantize_tool.graph.architecture import default_batch_size
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, float_view
from quantize_tool.hub import sentence_embedding
from quantize_tool.job.example import (
    example_from_flags,
    infer_example,
    parse_shape,
)
from quantize_tool.job.norm_evidence import FirstNorm
from quantize_tool.job.pixel_check import RAW, PixelCheck, Scaling
from quantize_tool.job.task_choice import settle_task, spread_sample
from quantize_tool.support.batches import Batch, Data, Rows, SubsetRows, in_order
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
    """The options that say where the model and the data come from."""

    model: str | nn.Module
    definition: str | None = None
    model_arguments: Sequence[str] = ()
    trust: bool = False
    input_shapes: Sequence[str] = ()
    data: dict[DataRole, Any] = field(default_factory=dict)
    resize: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    max_length: int | None = None
    label_column: str | None = None
    text_column: str | None = None
    batch_size: int | None = None
    task: str | None = None
    weights_key: str | None = None
    example_inputs: Any = None
    #: Whether the user's own loss or metric reads the labels.
    has_own_labels: bool = False
    #: Names, or a file of them.
    classes: Any = None
    channel_order: str | None = None

    @property
    def path(self) -> str:
        if not isinstance(self.model, str):
            raise InputError(
                f"Cannot read a model from a {type(self.model).__name__}. Give an nn.Module, a "
                "path, or timm:NAME, torchvision:NAME or hf:NAME."
            )
        return self.model

    def model_source(self) -> inputs.ModelSource:
        arguments = inputs.parse_model_arguments(self.model_arguments)
        return inputs.ModelSource(self.path, self.definition, arguments, self.weights_key)

    def data_name(self, role: DataRole) -> str:
        return f"{role} {self.data[role]}" if isinstance(self.data[role], str) else role

    def load_model(self, listener: Listener) -> inputs.LoadedModel:
        if isinstance(self.model, nn.Module):
            loaded = self._private_model(self.model, listener)
        else:
            loaded = inputs.load_model(self.model_source(), trust=self.trust, notify=listener.note)
        if isinstance(loaded.module, QuantizedModel):
            raise InputError("The model is already converted. Give the original float model.")
        return loaded

    def _private_model(self, model: nn.Module, listener: Listener) -> inputs.LoadedModel:
        """The caller's module as a file would give it: on the CPU, in float32 and in eval mode."""
        if self.definition or self.model_arguments or self.weights_key:
            raise InputError("--model, --model-arg and --weights-key are for a file, not a module.")
        loaded = inputs.loaded_from(model, listener.note)
        module = private_copy(loaded.module).cpu()
        for part in module.modules():
            part.training = False  # An exported program refuses eval().
        return replace(loaded, module=module)


@dataclass
class Job:
    """A captured float model with its data, whose labels are checked against its output."""

    sources: Sources
    loaded: inputs.LoadedModel
    captured: Capture
    state: dict[str, torch.Tensor]
    #: A Batch, or forward's arguments as the user gave them.
    example: Any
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
    def example_batch(self) -> Batch:
        """The example under the model's flat input names."""
        return Batch(kwargs=self.captured.signature.feed(self.example))

    @property
    def files(self) -> list[Path]:
        files = [*self.loaded.files, *(file for data in self.data.values() for file in data.files)]
        return [*files, *filter(None, [inputs.class_file(self.sources.classes)])]

    def feeder(self, data: Data) -> Feeder:
        reference = self.reference
        return Feeder(reference, data, self.sources.batch_size or default_batch_size(reference))

    def rows(self, role: DataRole) -> Data | None:
        """Of long texts, --data gives only the start, which keeps fitting affordable."""
        is_cut = role == "--data" and role in self.data
        return self.data[role].data if is_cut else self.whole_rows(role)

    def whole_rows(self, role: DataRole) -> Data | None:
        return inputs.for_scoring(self.data[role]) if role in self.data else None


def open_job(
    sources: Sources, loaded: inputs.LoadedModel, listener: Listener, trainable: bool = True
) -> Job:
    """With the pixels scaled as the evidence shows, where nothing states how."""
    job = _open(sources, loaded, listener, trainable)
    with own_randomness(0):
        scaling = _better_scaling(job, listener)
    if scaling is None:
        return job
    del job
    order = "bgr" if scaling.bgr else sources.channel_order
    sources = replace(sources, mean=scaling.mean, std=scaling.std, channel_order=order)
    return _open(sources, loaded, listener, trainable)


def _better_scaling(job: Job, listener: Listener) -> Scaling | None:
    """The one to read the pixels with instead. Stops if theirs is wrong and none is certain."""
    sources, task, specs = job.sources, job.scoring_task, job.captured.inputs
    if task is None or len(specs) != 1 or not job.captured.is_batch_first:
        return None
    reference, config = job.reference, job.loaded.preprocessing
    is_stated = sources.mean is not None or sources.std is not None or config is not None
    norm = FirstNorm.of(reference, job.loaded.module)
    checked: set[tuple[Scaling, bool]] = set()
    for role, found in job.data.items():
        if (read := found.preprocessing) is not None:
            applied, channels = Scaling(read.mean, read.std, read.bgr), read.channels or 1
        elif is_stated or norm is None or not (stored := _stored_pixels(job, found.data)):
            continue
        else:
            applied, channels = stored
        has_labels = job.feeder(found.data).first.labels is not None
        if checked & {(applied, True), (applied, has_labels)}:
            continue
        knows_order = read is None or config is not None or sources.channel_order is not None
        check = PixelCheck(
            reference, task, norm, found.data, applied, channels, is_stated, knows_order
        )
        finding, is_first = check.finding(by_norm_alone=read is None), not checked
        checked.add((applied, has_labels))
        if finding is None:
            continue
        name, best = sources.data_name(role), finding.certain
        doubt = f"The pixels of {name} are not as in the model's training: {finding.evidence}."
        keeps_scale = best and (best.mean, best.std) == (applied.mean, applied.std)
        # Later rows are for choosing and scoring, and must not decide what is fitted.
        if best and read and is_first and (keeps_scale or not is_stated):
            listener.note(f"{doubt} They are read again, as with {best.flags}.")
            return best
        fits = " or ".join(scaling.flags for scaling in finding.better[:3])
        if not finding.is_strong and (is_stated or not is_first):
            listener.note(f"{name} is unlike the training data, or wrongly scaled: {fits} fits.")
            continue
        raise InputError(
            f"{doubt} Give the preprocessing of training. What fits these rows is {fits}."
            + " Floats from a Dataset are used as they are, so do it there." * (read is None)
            + f" To keep them as they are, give {applied.flags}." * (not is_stated)
        )
    return None


def _stored_pixels(job: Job, data: Data) -> tuple[Scaling, int] | None:
    """The scaling and the channels of floats that were taken as ready, if they look like pixels."""
    (x,) = spread_sample(job.reference, data, "The data").feed.values()
    if x.ndim != 4 or x.shape[1] not in (1, 3) or not x.is_floating_point() or x.min() < 0:
        return None
    is_raw = 1 < x.max() <= 255 and not (x % 1).any()
    return (RAW if is_raw else Scaling(), x.shape[1]) if is_raw or x.max() <= 1 else None


def _open(sources: Sources, loaded: inputs.LoadedModel, listener: Listener, trainable: bool) -> Job:
    preprocessing = inputs.merge_preprocessing(
        loaded.preprocessing, sources.resize, sources.mean, sources.std, sources.channel_order
    )
    if sources.input_shapes and preprocessing and preprocessing.size and not sources.resize:
        *_, height, width = (0, *parse_shape(sources.input_shapes[0])[0])
        preprocessing = replace(preprocessing, size=(height, width))
    options = replace(_data_options(sources, loaded), preprocessing=preprocessing)
    if sources.classes is not None:
        names = inputs.read_classes(sources.classes, options.outputs, listener.note)
        options = replace(options, class_names=names, are_classes_given=True)
    data: dict[DataRole, inputs.LoadedData] = {}
    for role, spec in sources.data.items():
        if spec is not None:
            options = replace(options, split=_SPLITS[role])
            data[role] = _load_data(role, options, sources, listener)
            options = options.after(data[role])
            preprocessing = data[role].preprocessing or preprocessing
    metadata: dict[str, Any] = {
        "class_names": options.class_names,
        "preprocessing": preprocessing and preprocessing.metadata(),
    }
    if audio := next((found.audio for found in data.values() if found.audio), None):
        metadata["audio"] = asdict(audio)
    if not isinstance(sources.model, nn.Module):
        metadata["source"] = asdict(_absolute(sources.model_source()))
    with own_randomness(0):
        example = _example(sources, loaded, data, options.required_inputs, listener)
        takes_tokens = not tensors_in(split_example(example))[0].is_floating_point()
        loaded, added = sentence_embedding.with_own_output(loaded, sources.task, takes_tokens)
        head, metadata = loaded.sentence_head, metadata | added
        captured, state = capture(loaded.module, example, trainable)
        job = Job(sources, loaded, captured, state, example, data, metadata)
        named = {sources.data_name(role): found for role, found in data.items()}
        hints = Hints(sources.task, loaded.task_hint, head, has_own_labels=sources.has_own_labels)
        if captured.sites:  # Planning refuses a model with nothing to quantize.
            job.task, job.scoring_task = settle_task(job.reference, job.example_batch, named, hints)
    for found in data.values():
        if found.whole is not None and found.long_rows:
            try:
                list(map(len, Feeder(job.reference, SubsetRows(found.whole, found.long_rows), 1)))
            except InputError:  # The file will take one length, to which its callers cut too.
                found.whole = None
    if job.task is not None:
        metadata["task"] = job.task.name
    return job


def _load_data(
    role: DataRole, options: inputs.DataOptions, sources: Sources, listener: Listener
) -> inputs.LoadedData:
    if isinstance(spec := sources.data[role], str):
        return inputs.load_data(spec, options, trust=sources.trust, notify=listener.note)
    return inputs.data_from(spec, options, listener.note, role)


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
) -> Any:
    if sources.example_inputs is not None:
        return map_leaves(_on_cpu_in_float32, sources.example_inputs)
    for role, found in data.items():
        batch = next(in_order(found.data, _EXAMPLE_ROWS, input_count), None)
        if batch is None:
            raise InputError(f"{sources.data_name(role)} has no rows. Give at least one.")
        batch = map_leaves(_on_cpu_in_float32, batch)
        if isinstance(found.data, Rows):
            batch = as_model_takes(loaded.module, batch)
        elif all(len(x) == len(batch) for x in (*batch.args, *batch.kwargs.values())):
            # Inputs of unequal length, as a graph's nodes and edges, have no rows to cut.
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


def _on_cpu_in_float32(_: str, value: Any) -> Any:
    """As the job's copy of the model is, wherever the caller's own lives."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu().float() if value.dtype in (torch.half, torch.bfloat16) else value.cpu()


def _look_alike(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x) if x.is_floating_point() and x.isfinite().all() else x
