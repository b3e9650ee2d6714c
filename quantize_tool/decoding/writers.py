"""The writer for a loaded model, or for a saved folder."""

from pathlib import Path
from typing import Any

from quantize_tool import inputs
from quantize_tool.decoding.continuing import Continuing
from quantize_tool.decoding.transcribing import Spelling, Transcribing
from quantize_tool.decoding.translating import Translating
from quantize_tool.decoding.writer import Writer
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import explained
from quantize_tool.inputs.models.generating import Writes, what_it_writes
from quantize_tool.runtime.steps import ENCODER_FILE
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_WRITERS: dict[Writes, type[Writer[Any]]] = {
    Writes.CONTINUATION: Continuing,
    Writes.TRANSLATION: Translating,
    Writes.TRANSCRIPT: Transcribing,
    Writes.LETTERS: Spelling,
}
_GENERATION_FILE = "generation_config.json"


def writer_of(loaded: inputs.LoadedModel) -> Writer[Any] | None:
    """None unless the model generates, and came with what reads its inputs and spells its text."""
    module: Any = loaded.module
    writes = what_it_writes(module)
    if not writes or loaded.tokenizer is None or (writes.hears and not loaded.feature_extractor):
        return None
    rules = module.generation_config if writes.has_cache else None
    return _WRITERS[writes](module.config, rules, loaded.tokenizer, loaded.feature_extractor)


def writer_in(folder: Path) -> Writer[Any]:
    fix = f"Give a folder that {Option('save_pretrained')} wrote for a model that generates."
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. {fix}")
    library, place = import_library("transformers"), str(folder.resolve())
    with explained(f"Cannot read {folder}", fix):
        config = library.AutoConfig.from_pretrained(place, trust_remote_code=False)
        hears, rules = (folder / "preprocessor_config.json").is_file(), None
        if "".join(config.architectures or ()).endswith("ForCTC"):
            writes = Writes.LETTERS
        elif not (folder / _GENERATION_FILE).is_file():
            raise InputError(f"{folder} has no {_GENERATION_FILE}. {fix}")
        else:
            rules = library.GenerationConfig.from_pretrained(place)
            with_encoder = Writes.TRANSCRIPT if hears else Writes.TRANSLATION
            writes = with_encoder if (folder / ENCODER_FILE).is_file() else Writes.CONTINUATION
        readers = [library.AutoTokenizer, *[library.AutoFeatureExtractor] * writes.hears]
        found = (reader.from_pretrained(place, trust_remote_code=False) for reader in readers)
        return _WRITERS[writes](config, rules, *found)
