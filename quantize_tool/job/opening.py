"""Load a job's model, read its data, capture the model on them, and settle its task."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.capture import capture
from quantize_tool.capture.signature import split_example
from quantize_tool.capture.structure import tensors_in
from quantize_tool.graph.feeding import Feeder
from quantize_tool.hub import sentence_embedding
from quantize_tool.inputs import Split
from quantize_tool.job.choices import Choices
from quantize_tool.job.example import choose_example, parse_shape
from quantize_tool.job.example_reading import read_example_rows
from quantize_tool.job.job import Job
from quantize_tool.job.scaling import better_scaling
from quantize_tool.job.sources import Sources
from quantize_tool.job.task_choice import settle_task
from quantize_tool.run.run import Run
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.batches import SubsetRows
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.seeding import own_randomness
from quantize_tool.tasks.guessing import Hints


def load_with_recipe(
    sources: Sources, choices: Choices, listener: Listener
) -> tuple[inputs.LoadedModel, Recipe]:
    if sources.definition is None:
        choices.combined()  # Fail at once; the model's own code may still register the scheme.
    return sources.load_model(listener), choices.combined()


def open_job(
    sources: Sources,
    loaded: inputs.LoadedModel,
    listener: Listener,
    trainable: bool = True,
    deadline: float = math.inf,
) -> Job:
    """Read the data and capture the model: twice, if the first try shows another pixel scaling."""
    job = _open(sources, loaded, Run(listener, deadline=deadline), trainable)
    with own_randomness(0):
        scaling = better_scaling(job, listener)
    if scaling is None:
        return job
    del job
    order = "bgr" if scaling.bgr else sources.channel_order
    sources = replace(sources, mean=scaling.mean, std=scaling.std, channel_order=order)
    return _open(sources, loaded, Run(listener, deadline=deadline), trainable)


def _open(sources: Sources, loaded: inputs.LoadedModel, run: Run, trainable: bool) -> Job:
    listener = run.listener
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
    data: dict[Split, inputs.LoadedData] = {}
    writer, answered = read_example_rows(sources, loaded, options, run)
    for split, spec in sources.data.items():
        if spec is not None:
            options = replace(options, split=split)
            data[split] = answered.get(split) or _load_data(split, options, sources, listener)
            options = options.after(data[split])
            preprocessing = data[split].preprocessing or preprocessing
    metadata: dict[str, Any] = {
        "class_names": options.class_names,
        "preprocessing": preprocessing and preprocessing.metadata(),
    }
    if audio := next((found.audio for found in data.values() if found.audio), None):
        metadata["audio"] = asdict(audio)
    if not isinstance(sources.model, nn.Module):
        metadata["source"] = asdict(_absolute(sources.model_source()))
    with own_randomness(0):
        example = choose_example(sources, loaded, data, options.required_inputs, listener)
        takes_tokens = not tensors_in(split_example(example))[0].is_floating_point()
        loaded, added = sentence_embedding.with_own_output(loaded, sources.task, takes_tokens)
        head, metadata = loaded.sentence_head, metadata | added
        captured, state = capture(loaded.module, example, trainable)
        job = Job(sources, loaded, captured, state, example, data, metadata, writer=writer)
        hints = Hints(sources.task, loaded.task_hint, head, has_own_labels=sources.has_own_labels)
        hints = replace(hints, decoder=sources.decoder_for(loaded))
        if captured.sites:  # Planning refuses a model with nothing to quantize.
            job.task, job.scoring_task = settle_task(
                job.reference, job.example_batch, data, sources, hints
            )
    for found in data.values():
        if found.whole is not None and found.long_rows:
            try:
                list(map(len, Feeder(job.reference, SubsetRows(found.whole, found.long_rows), 1)))
            except InputError:  # The file will take one length, to which its callers cut too.
                found.whole = None
    if writer and job.task and job.scoring_task:
        # An encoder's states count only through the tokens that they lead to.
        job.task, job.scoring_task = (
            replace(task, others=(), foregrounds=()) for task in (job.task, job.scoring_task)
        )
    if job.task is not None:
        metadata["task"] = job.task.name
    return job


def _load_data(
    split: Split, options: inputs.DataOptions, sources: Sources, listener: Listener
) -> inputs.LoadedData:
    if isinstance(spec := sources.data[split], str):
        return inputs.load_data(spec, options, trust=sources.trust, notify=listener.note)
    return inputs.data_from(spec, options, listener.note, str(split))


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
        target_column=sources.target_column,
        prompt=loaded.prompt if sources.prompt is None else sources.prompt,
        sample_rate=sources.sample_rate_for(loaded),
        batch_size=sources.batch_size or inputs.DataOptions.batch_size,
        task=sources.task or loaded.task_hint,
    )
