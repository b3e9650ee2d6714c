"""The jobs that start from a checkpoint, and `inspect`."""

from dataclasses import replace
from pathlib import Path

import torch

from quantize_tool import inputs
from quantize_tool.api import checkpoints
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import make_plan
from quantize_tool.hub.folder import PretrainedFolder, check_request
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.job.choices import Choices
from quantize_tool.job.opening import load_with_recipe, open_job
from quantize_tool.job.sources import Sources
from quantize_tool.outputs.checkpoint_file import read_header
from quantize_tool.outputs.drafts import drafting
from quantize_tool.outputs.output_files import OutputFiles
from quantize_tool.report.distributions import distributions
from quantize_tool.report.layers import Summary, summarise
from quantize_tool.report.outcome import Outcome
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.targets.registry import find_target, source_target, validator_of
from quantize_tool.validation.checks import BATCH_SIZES, Validation


def _source(sources: Sources, listener: Listener) -> inputs.ModelSource:
    stored = read_header(sources.path).metadata.get("source")
    given = sources.model_source()
    if stored is None and given.definition is None:
        raise InputError(
            f"{sources.path} does not name its model. Add {Option('model', 'FILE.py:NAME')}."
        )
    source = inputs.ModelSource.from_json(stored, given.path) if stored else replace(given, path="")
    return inputs.vetted_source(source, given, trust=sources.trust, notify=listener.note)


def _architecture(sources: Sources, listener: Listener) -> inputs.LoadedModel:
    source = _source(sources, listener)
    return inputs.build_architecture(source, trust=sources.trust, notify=listener.note)


def _reopen(sources: Sources, loaded: inputs.LoadedModel) -> tuple[QuantizedModel, Feed]:
    model = checkpoints.load(sources.path, loaded.module)
    generator = torch.Generator().manual_seed(0)
    return model, model.quantization.interface.random_feed(max(BATCH_SIZES), generator)


def export_job(
    sources: Sources,
    output: Path | None,
    target: str,
    listener: Listener,
    save_pretrained: Path | None = None,
    packing: str | None = None,
) -> Outcome:
    path, kind = Path(sources.path), find_target(target).with_packing(packing)
    label = kind.name if kind.labels_exports else ""
    # A checkpoint that had to take another name has its main file's suffix in it.
    stem = path.stem.removesuffix(".onnx")
    if source := source_target(Path(stem)):
        stem = stem.removesuffix(source.suffix)
    outputs = (
        OutputFiles.named(output, kind)
        if output
        else OutputFiles.beside(path.parent, stem, label, kind)
    )
    read_header(path)
    outputs.check([path])
    with outputs.locked():
        return _export(sources, outputs, listener, save_pretrained)


def _export(
    sources: Sources,
    outputs: OutputFiles,
    listener: Listener,
    save_pretrained: Path | None,
) -> Outcome:
    loaded = _architecture(sources, listener)
    if save_pretrained:
        check_request(save_pretrained, loaded, outputs.target, outputs.paths)
    model, feed = _reopen(sources, loaded)
    captured, metadata = model.quantization.capture, model.quantization.metadata
    saved = save_pretrained and PretrainedFolder.prepare(
        save_pretrained, loaded, captured, metadata, listener.note
    )
    del loaded
    with drafting(outputs) as drafts:
        if generating := saved.generating if saved else None:
            validation = generating.write_drafts(model, drafts, None)
        if not (generating and generating.is_one_file):
            validation = outputs.target.export(model, feed, drafts.main_draft())
        outcome = drafts.outcome(model, validation)
        if saved:
            outcome = saved.added_to(drafts, outcome, model, listener)
        return drafts.publish_with_report(outcome, distributions(model))


def validate_job(
    path: Path, saved: Path | None, sources: Sources, listener: Listener
) -> Validation:
    validate = validator_of(path)
    saved = saved or next(
        iter(OutputFiles(path).earlier("checkpoint")), path.with_suffix(".safetensors")
    )
    if not saved.exists():
        raise InputError(
            f"There is no {saved} to compare with. Name the file with {Option('checkpoint')}."
        )
    sources = replace(sources, model=str(saved))
    model, feed = _reopen(sources, loaded := _architecture(sources, listener))
    if path.suffix.lower() == ".onnx" and (entry := GeneratingFiles.entry_of(path, loaded)):
        model, feed = entry.given_to(model), entry.example
    del loaded
    return validate(model, feed)


def inspect_job(sources: Sources, choices: Choices, listener: Listener) -> Summary:
    loaded, recipe = load_with_recipe(sources, choices, listener)
    job = open_job(sources, loaded, listener)
    return summarise(job.converted(make_plan(job.captured, recipe)))
