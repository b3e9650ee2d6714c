"""--save-pretrained: a folder that transformers.js, Optimum and sentence-transformers load."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool import inputs
from quantize_tool.api.exporting import export_feed
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.copying import private_copy
from quantize_tool.formats.archives import StrPath
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.hub import sentence_embedding
from quantize_tool.hub.client_view import (
    Interface,
    check_free_length,
    check_kind,
    refusal,
    shapes_of,
)
from quantize_tool.hub.image_processor import ImageProcessor
from quantize_tool.hub.settings_files import (
    PLAIN_TOKENIZER,
    Files,
    as_json,
    config_files,
    processor_settings,
    tokenizer_files,
)
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.sentence_settings import CROSS_ENCODER, SentenceSettings
from quantize_tool.inputs.options import token_limit
from quantize_tool.outputs.drafts import Drafts
from quantize_tool.report.outcome import Outcome
from quantize_tool.runtime.reader import stored_files
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.folders import check_folder, free_folder, write_folder
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import as_keywords, in_keywords
from quantize_tool.support.plain_text import escaped
from quantize_tool.validation.checks import Validation

MODEL_FILE = "onnx/model.onnx"
#: Those whose files onnxruntime runs as they are.
TARGETS = ("portable", "ort", "standard")
_FOR_SPEED = (
    "transformers.js and Optimum do not load the kernel library. To come near int8's speed there, "
    "convert with both --activations int8 and --target standard."
)
_STAGE = "Saving the folder"
_PROCESSOR_FILE = "preprocessor_config.json"


@in_keywords
@torch.inference_mode(False)
def save_pretrained(
    model: QuantizedModel,
    original: nn.Module,
    folder: StrPath,
    *,
    processor: Any = None,
    target: str = "portable",
) -> None:
    """Write a converted Hugging Face model as a folder for transformers.js and Optimum.

    The folder gets a validated onnx/model.onnx, the config, and the tokenizer or processor. Only
    files that an earlier call wrote are replaced.

    Args:
        model: The quantized model, from `convert` or `load`.
        original: The float model that it was made from.
        folder: It is created if it does not exist.
        processor: The tokenizer, image processor or audio feature extractor. By default the one
            in the place that `original` was loaded from.
        target: "portable", "ort" or "standard", as for `export`.

    Example:
        >>> from transformers import ResNetConfig, ResNetModel, ViTImageProcessor
        >>> resnet = ResNetModel(ResNetConfig(hidden_sizes=[8], depths=[1], layer_type="basic"))
        >>> small = qt.convert(resnet, torch.rand(2, 3, 32, 32))
        >>> qt.save_pretrained(small, resnet, "web", processor=ViTImageProcessor())
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be saved. Call quantize_tool.convert first.")
    notes: list[str] = []
    loaded = inputs.loaded_from(original, notes.append, processor)
    check_request(Path(folder), loaded, target)
    loaded.module = private_copy(loaded.module).to("cpu", torch.float32).eval()
    captured, metadata = model.quantization.capture, model.quantization.metadata
    prepared = PretrainedFolder.prepare(Path(folder), loaded, captured, metadata, notes.append)
    check_folder(Path(folder), {**prepared.files, MODEL_FILE: None})
    with on_cpu(model) as model:
        files, validation = prepared.contents(model, target)
    write_folder(Path(folder), files)
    for note in (*notes, *validation.notes):
        warnings.warn(escaped(as_keywords(note)), stacklevel=4)


def check_request(
    folder: Path, loaded: inputs.LoadedModel, target: str, outputs: Iterable[Path] = ()
) -> None:
    """What can be refused before the data is read. `outputs` are the run's other files."""
    if target not in TARGETS:
        raise refusal(
            f"the clients cannot run the target {target}", f"Choose from {', '.join(TARGETS)}."
        )
    check_kind(loaded.module)
    for output in outputs:
        if (folder / MODEL_FILE).resolve().is_relative_to(output.resolve()):
            raise refusal(
                f"it would write at {output}, which the run needs for a file of its own",
                "Choose another name with -o.",
            )
    free_folder(folder, {"config.json": None, MODEL_FILE: None})


@dataclass(frozen=True)
class PretrainedFolder:
    """All of the folder but its ONNX file, made and checked before any fitting."""

    path: Path
    files: Files
    #: None if the run's own file has the inputs and outputs that the clients expect.
    interface: Interface | None
    image_processor: ImageProcessor | None

    @classmethod
    def prepare(
        cls,
        path: Path,
        loaded: inputs.LoadedModel,
        converted: Capture,
        metadata: Mapping[str, Any],
        notify: Notify,
    ) -> "PretrainedFolder":
        """After `check_request`. `converted` and `metadata` are those of the quantized model."""
        interface = Interface.unless_met(loaded, converted, metadata)
        captured = interface.captured if interface else converted
        images = ImageProcessor.of(loaded, metadata)
        files = config_files(loaded.module, metadata) | _reader_files(loaded, images, notify)
        if sentence_embedding.OUTPUT in captured.evaluation.output_names:
            files |= _sentence_files(loaded, metadata, notify)
        prepared = cls(path, files, interface, images)
        prepared._check_shapes(shapes_of(captured))
        return prepared

    def contents(
        self, model: QuantizedModel, target: str, exported: tuple[Path, Validation] | None = None
    ) -> tuple[Files, Validation]:
        """All the folder's files, for a model on the CPU and in eval mode.

        `exported` is the model's file for this target, if the run has written one.
        """
        with scratch_folder() as scratch:
            if self.interface or not exported:
                draft = scratch / Path(MODEL_FILE).name
                if self.interface:
                    model, example = self.interface.given_to(model), self.interface.example
                else:
                    generator = torch.Generator().manual_seed(0)
                    example = model.quantization.capture.random_feed(2, generator)
                exported = draft, export_feed(model, example, draft, target)
            self._check_shapes(exported[1].input_shapes)
            graph, *weights = stored_files(exported[0])
            onnx_files = {MODEL_FILE: graph} | {f"onnx/{file.name}": file for file in weights}
            contents = {name: file.read_bytes() for name, file in onnx_files.items()}
        return self.files | contents, exported[1]

    def added_to(
        self, drafts: Drafts, outcome: Outcome, model: QuantizedModel, listener: Listener
    ) -> Outcome:
        """Add the folder to the drafts of a run that has exported `model`."""
        listener.progress(_STAGE, 0)
        files, validation = self.contents(model, outcome.target, (drafts.main, outcome.validation))
        drafts.add_pretrained(self.path, files)
        listener.progress(_STAGE, 1)
        notes = validation.notes
        if outcome.target != "standard" or not model.quantization.quantized_inputs:
            notes += (_FOR_SPEED,)
        return replace(outcome, notes=tuple(dict.fromkeys((*outcome.notes, *notes))))

    def _check_shapes(self, shapes: Mapping[str, Sequence[int | str]]) -> None:
        check_free_length(shapes)
        if self.image_processor:
            self.image_processor.check_fits(shapes["pixel_values"])


def _reader_files(
    loaded: inputs.LoadedModel, images: ImageProcessor | None, notify: Notify
) -> Files:
    """Of whatever turns a text, an image or a sound into the model's inputs."""
    if images:
        return {_PROCESSOR_FILE: as_json(images.settings)}
    if loaded.feature_extractor is not None:
        return {_PROCESSOR_FILE: as_json(processor_settings(loaded.feature_extractor))}
    if loaded.tokenizer is None:
        notify(
            "The model came with no tokenizer or processor, so the saved folder has none, and a "
            "pipeline cannot open it. Save one beside the original model to have it included."
        )
        return {}
    files = tokenizer_files(loaded.tokenizer, loaded.module)
    if loaded.sentence_settings and loaded.sentence_settings.kind == CROSS_ENCODER:
        files |= _sentence_files(loaded, {}, notify)
    if "tokenizer.json" not in files:
        notify("The model's tokenizer has no tokenizer.json, so transformers.js cannot read it.")
    elif (
        "token_type_ids" in loaded.tokenizer.model_input_names
        and json.loads(files["tokenizer_config.json"])["tokenizer_class"] == PLAIN_TOKENIZER
    ):
        notify(
            "transformers.js marks the two texts of a pair only for tokenizers that it knows by "
            "name. For this one, call it with return_token_type_ids: true."
        )
    return files


def _sentence_files(
    loaded: inputs.LoadedModel, metadata: Mapping[str, Any], notify: Notify
) -> Files:
    """sentence-transformers runs the file's token states through steps of its own."""
    head = loaded.sentence_head or inputs.SentenceHead()
    described = sentence_embedding.describe(head)
    if metadata.get(sentence_embedding.METADATA_KEY, described) != described:
        notify(
            "The checkpoint pools its tokens in another way than the given model, so the saved "
            "folder has no files for sentence-transformers."
        )
        return {}
    module: Any = loaded.module
    length = loaded.tokenizer and token_limit(loaded.tokenizer, module)
    settings = loaded.sentence_settings or SentenceSettings()
    return settings.as_files(module.config.get_text_config().hidden_size, length)
