"""A folder that transformers.js, Optimum and sentence-transformers load."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.conversion import on_cpu
from quantize_tool.graph.entry_point import EntryPoint
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.hub import sentence_embedding
from quantize_tool.hub.client_view import (
    check_free_length,
    check_inputs,
    check_kind,
    client_view,
    refusal,
    shapes_of,
)
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.hub.image_processor import ImageProcessor
from quantize_tool.hub.settings_files import (
    PLAIN_TOKENIZER,
    Files,
    as_json,
    config_files,
    generation_files,
    processor_settings,
    tokenizer_files,
)
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.generating import what_it_writes
from quantize_tool.inputs.models.sentence_settings import CROSS_ENCODER, SentenceSettings
from quantize_tool.inputs.options import token_limit
from quantize_tool.lowering.translation import Translator
from quantize_tool.outputs.drafts import Drafts
from quantize_tool.report.outcome import Outcome
from quantize_tool.runtime.low_memory import overflows_a_browser
from quantize_tool.runtime.reader import load_onnx, stored_files
from quantize_tool.runtime.steps import MODEL_FILE
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.folders import free_folder
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.targets.registry import find_target, target_names
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import Validation

_TOO_LARGE = (
    "A browser will probably not open the folder: decoding so many weights takes more memory than "
    "WebAssembly has. Node and Optimum have no such limit."
)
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
    """All of the folder but its ONNX files, made and checked before any fitting."""

    path: Path
    files: Files
    #: None if the run's own file has the inputs and outputs that the clients expect.
    client_view: EntryPoint | None = None
    image_processor: ImageProcessor | None = None
    generating: GeneratingFiles | None = None
    _translator: Translator = field(default_factory=Translator)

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
        images = ImageProcessor.of(loaded, metadata)
        files = config_files(loaded.module, metadata) | _reader_files(loaded, images, notify)
        if (writes := what_it_writes(loaded.module)) and writes.has_cache:
            check_inputs(loaded, converted, "decoder_input_ids", "decoder_attention_mask")
            try:
                generating = GeneratingFiles.of(loaded)
            except InputError as error:
                raise refusal(str(error).removesuffix(".")) from error
            return cls(path, generation_files(loaded.module, files), generating=generating)
        view = client_view(loaded, converted, metadata)
        captured = view.captured if view else converted
        if sentence_embedding.OUTPUT in captured.interface.output_names:
            files |= _sentence_files(loaded, metadata, notify)
        prepared = cls(path, files, view, images)
        prepared._check_shapes(shapes_of(captured))
        return prepared

    def contents(
        self, model: QuantizedModel, target: Target, exported: tuple[Path, Validation] | None = None
    ) -> tuple[Files, Validation]:
        """All the folder's files, for a model on the CPU and in eval mode.

        `exported` is what the run has written for this target: its file, or the folder with those
        of a model that generates.
        """
        with scratch_folder() as scratch:
            if self.generating:
                exported = exported or (scratch, self.generating.write(model, target, scratch))
                graphs = {name: exported[0] / name for name in self.generating.entry_points}
            else:
                if self.client_view or not exported:
                    draft = Draft(scratch / Path(MODEL_FILE).name)
                    exported = draft.path, target.export(*self._as_called(model), draft)
                self._check_shapes(exported[1].input_shapes)
                graphs = {MODEL_FILE: exported[0]}
            data = (file for graph in graphs.values() for file in stored_files(graph)[1:])
            onnx_files = graphs | {f"onnx/{file.name}": file for file in data}
            contents = {name: file.read_bytes() for name, file in onnx_files.items()}
            is_large = any(overflows_a_browser(load_onnx(graph)) for graph in graphs.values())
        notes = exported[1].notes + (_TOO_LARGE,) * is_large
        return self.files | contents, replace(exported[1], notes=notes)

    def trial_size(self, model: QuantizedModel, target: Target) -> int:
        """The most bytes of a file that the run's own cannot stand for; 0 if there is none."""
        if not self.client_view:
            return 0
        with scratch_folder() as scratch, on_cpu(model) as model:
            draft = Draft(scratch / Path(MODEL_FILE).name, translator=self._translator)
            return target.trial_size(*self._as_called(model), draft, False)

    def _as_called(self, model: QuantizedModel) -> tuple[QuantizedModel, Feed]:
        if self.client_view:
            return self.client_view.given_to(model), self.client_view.example
        generator = torch.Generator().manual_seed(0)
        return model, model.quantization.interface.random_feed(2, generator)

    def added_to(
        self, drafts: Drafts, outcome: Outcome, model: QuantizedModel, listener: Listener
    ) -> Outcome:
        """Add the folder to the drafts of a run that has exported `model`."""
        listener.progress(_STAGE, 0)
        target, exported = drafts.outputs.target, drafts.scratch if self.generating else drafts.main
        files, validation = self.contents(model, target, (exported, outcome.validation))
        drafts.add_pretrained(self.path, files)
        listener.progress(_STAGE, 1)
        if self.generating:
            outcome = replace(outcome, quantized_bytes=self.generating.size(exported))
        notes = validation.notes
        has_int8_products = self.generating or model.quantization.quantized_inputs
        if not (target.suits_int8_kernels and has_int8_products):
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
    files: Files = {}
    if loaded.feature_extractor is not None:
        files[_PROCESSOR_FILE] = as_json(processor_settings(loaded.feature_extractor))
        if not what_it_writes(loaded.module):
            return files
    if loaded.tokenizer is None:
        notify(
            "The model came with no tokenizer or processor, so the saved folder has none, and a "
            "pipeline cannot open it. Save one beside the original model to have it included."
        )
        return files
    files |= tokenizer_files(loaded.tokenizer, loaded.module)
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
