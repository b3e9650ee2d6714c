"""What the readers need to know about the model, and what they return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from torch import Tensor

from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Data, Rows
from quantize_tool.support.options import Option


class Split(Enum):
    """What rows are for. The value is the option that gives them."""

    TRAINING = "data"
    VALIDATION = "val_data"
    EVALUATION = "eval_data"

    def __str__(self) -> str:
        return str(Option(self.value))


_TRAIN = ("train", "training", "trainval")
_VAL, _TEST = ("val", "valid", "validation"), ("test", "testing")
#: What the parts of a set are called, the best for each use first.
_PREFERENCES: dict[Split, tuple[str, ...]] = {
    Split.TRAINING: (*_TRAIN, *_VAL, "eval", *_TEST),
    Split.VALIDATION: (*_VAL, "eval", *_TEST, *_TRAIN),
    Split.EVALUATION: (*_TEST, "eval", *_VAL, *_TRAIN),
}
SPLIT_NAMES = _PREFERENCES[Split.TRAINING]
#: Unless `max_length` says otherwise, fitting reads this much of a text, and scoring all of it.
FITTED_TOKENS = 128


@dataclass(frozen=True)
class AudioFormat:
    sample_rate: int
    #: The length to which every clip is padded or cut.
    samples: int


@dataclass(frozen=True)
class DataOptions:
    #: The parameters of the model's `forward`, in order.
    input_names: tuple[str, ...] = ("x",)
    #: How many of them have no default.
    required_inputs: int = 1
    #: The shape of one row of the first input.
    sample_shape: tuple[int, ...] | None = None
    #: The input channels of the first convolution.
    channels: int | None = None
    #: The inputs of the first layer, where that is a Linear.
    features: int | None = None
    #: The outputs of the last layer, where that is a Linear.
    outputs: int | None = None
    preprocessing: ImagePreprocessing | None = None
    tokenizer: Any | None = None
    #: The model's classes, to which named labels are matched.
    class_names: list[str] | None = None
    #: True if they come from `classes`, so that every label must be among them.
    are_classes_given: bool = False
    max_length: int | None = None
    #: The most tokens that the model takes, and the one that it pads with.
    token_limit: int | None = None
    pad_token: int = 0
    #: Names, or numbers counted from 1, with commas between; or "none".
    label_column: str | None = None
    text_column: str | None = None
    target_column: str | None = None
    #: The model's, to which recordings are resampled.
    sample_rate: int | None = None
    #: Which part to take from a source that holds several.
    split: Split = Split.TRAINING
    #: Whether the first input is indices, such as token IDs. None goes by the data's own type.
    integer_input: bool | None = None
    #: For an IterableDataset, the only source that is batched as it is read.
    batch_size: int = 64
    #: By its name in `task`. It settles what the data alone cannot, such as masks or targets.
    task: str | None = None
    #: Goes before each text, or the first of a pair, that does not start with it.
    prompt: str = ""
    decoder_inputs: Callable[[Tensor], Tensor] | None = None
    feature_extractor: Any | None = None
    #: Whether the model runs on a batch of this shape as its one input.
    accepts: Callable[[tuple[int, ...]], bool] | None = None
    #: Those of the data read before, which this must agree with.
    audio: AudioFormat | None = None
    column_names: tuple[str, ...] | None = None

    @property
    def has_numerals_for_classes(self) -> bool:
        """Then a label such as 5 is a name, as with `classes` 1,2,3,4,5, and not an index."""
        names = self.class_names or ()
        return self.are_classes_given and all(name.lstrip("-").isdecimal() for name in names)

    def after(self, earlier: "LoadedData") -> "DataOptions":
        """The options for a run's next source, so that it is read as the first one was."""
        transform = self.preprocessing and self.preprocessing.transform
        keeps_size = transform and transform.size_varies and earlier.preprocessing
        return replace(
            self,
            preprocessing=earlier.preprocessing if keeps_size else self.preprocessing,
            class_names=self.class_names or earlier.class_names,
            audio=self.audio or earlier.audio,
            column_names=self.column_names or earlier.column_names,
        )


@dataclass
class LoadedData:
    data: Data
    class_names: list[str] | None = None
    files: tuple[Path, ...] = ()
    #: Changes when the data does, but not when it is moved or copied.
    fingerprint: str = ""
    #: What was applied to the pixels.
    preprocessing: ImagePreprocessing | None = None
    audio: AudioFormat | None = None
    #: The names of a table's input columns, in the order in which the model gets them.
    column_names: tuple[str, ...] | None = None
    #: The task that the form of the labels shows, by its name in `task`.
    task_hint: str | None = None
    #: The rows for scoring, where `data` holds only the start of long texts or recordings.
    whole: Rows | None = None
    #: Those of them that must be batched alone, since padding would change the others.
    long_rows: tuple[int, ...] = ()


def preferred_split(available: Iterable[str], options: DataOptions) -> str:
    """Choose among some of `SPLIT_NAMES`."""
    return min(available, key=_PREFERENCES[options.split].index)
