"""A folder that transformers.js, Optimum and sentence-transformers load."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.hub import sentence_embedding
from quantize_tool.hub.client_view import (
    ClientView,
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
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.folders import free_folder
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.targets.registry import find_target, target_names
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import Validation

MODEL_FILE = "onnx/model.onnx"
_STAGE = "Saving the folder"
_PROCESSOR_FILE = "preprocessor_config.json"


def check_request(
    folder: Path, loaded: inputs.LoadedModel, target: Target, outputs: Iterable[Path] = ()
) -> None:
    """Refuse what can be refused before the data is read. `outputs` are the run's other files."""
    if not target.is_for_a_runtime:
        names = ", ".join(name for name in target_names() if find_target(name).is_for_a_runtime)
        raise refusal(f"the clients cannot run the target {target.name}", f"Choose from {names}.")
    check_kind(loaded.module)
    for output in outputs:
        if (folder / MODEL_FILE).resolve().is_relative_to(output.resolve()):
            raise refusal(
                f"it would write at {output}, which the run needs for a file of its own",
                f"Choose another name with {Option('output')}.",
            )
    free_folder(folder, {"config.json": None, MODEL_FILE: None})


@dataclass(frozen=True)
class PretrainedFolder:
    """All of the folder but its ONNX file, made and checked before any fitting."""

    path: Path
    files: Files
    #: None if the run's own file has the inputs and outputs that the clients expect.
    client_view: ClientView | None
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
        """The folder for a model with this capture and metadata. Call `check_request` first."""
        client_view = ClientView.if_needed(loaded, converted, metadata)
        captured = client_view.captured if client_view else converted
        images = ImageProcessor.of(loaded, metadata)
        files = config_files(loaded.module, metadata) | _reader_files(loaded, images, notify)
        if sentence_embedding.OUTPUT in captured.interface.output_names:
            files |= _sentence_files(loaded, metadata, notify)
        prepared = cls(path, files, client_view, images)
        prepared._check_shapes(shapes_of(captured))
        return prepared

    def contents(
        self, model: QuantizedModel, target: Target, exported: tuple[Path, Validation] | None = None
    ) -> tuple[Files, Validation]:
        """All the folder's files, for a model on the CPU and in eval mode.

        `exported` is the model's file for this target, if the run has written one.
        """
        with scratch_folder() as scratch:
            if self.client_view or not exported:
                draft = scratch / Path(MODEL_FILE).name
                if self.client_view:
                    model, example = self.client_view.given_to(model), self.client_view.example
                else:
                    generator = torch.Generator().manual_seed(0)
                    example = model.quantization.interface.random_feed(2, generator)
                exported = draft, target.export(model, example, Draft(draft))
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
        target = drafts.outputs.target
        files, validation = self.contents(model, target, (drafts.main, outcome.validation))
        drafts.add_pretrained(self.path, files)
        listener.progress(_STAGE, 1)
        notes = validation.notes
        if not target.suits_int8_kernels or not model.quantization.quantized_inputs:
            notes += (_advice_for_speed(),)
        return replace(outcome, notes=tuple(dict.fromkeys((*outcome.notes, *notes))))

    def _check_shapes(self, shapes: Mapping[str, Sequence[int | str]]) -> None:
        check_free_length(shapes)
        if self.image_processor:
            self.image_processor.check_fits(shapes["pixel_values"])


def _reader_files(
    loaded: inputs.LoadedModel, images: ImageProcessor | None, notify: Notify
) -> Files:
    """The files of whatever turns a text, an image or a sound into the model's inputs."""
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
    """The files by which sentence-transformers runs the token states through its own steps."""
    head = loaded.sentence_head or inputs.SentenceHead()
    described = head.as_json()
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


def _advice_for_speed() -> str:
    return (
        "transformers.js and Optimum do not load the kernel library. To come near int8's speed "
        f"there, convert with {Option('activations', 'auto')} and the default target."
    )
