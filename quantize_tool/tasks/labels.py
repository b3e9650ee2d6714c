"""Check that labels are what a task needs, and name the row where they are not."""

from collections.abc import Sequence

from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


def refuse_labels(labels: Tensor, wrong: Tensor, rows: Sequence[int], reason: str) -> None:
    """Raise for the first label that is `wrong`. `rows` numbers the rows, or is empty."""
    if wrong.any():
        position = tuple(wrong.nonzero()[0].tolist())
        row = f"Row {rows[position[0]]}" if len(rows) == len(labels) else "A row"
        raise InputError(f"{row} has the label {labels[position].item():g}, but {reason}")


def class_numbers(labels: Tensor, classes: int, rows: Sequence[int]) -> Tensor:
    """The labels as int64, each a class or `IGNORED_LABEL`."""
    numbers = labels.long()
    known = (numbers >= 0) & (numbers < classes) | (numbers == IGNORED_LABEL)
    from_one = numbers.min() >= 1 and numbers.max() == classes
    refuse_labels(
        labels,
        ~known | (numbers != labels),
        rows,
        f"the model's {classes} classes are the whole numbers 0 to {classes - 1}. "
        + ("Subtract 1 from the labels." if from_one else "Check the labels and the model."),
    )
    return numbers


def bad_shape(label_shape: Sequence[int], row_shape: Sequence[object], wanted: str) -> InputError:
    return InputError(
        f"Each label has shape {tuple(label_shape)}, which does not fit the model's output of "
        f"shape {tuple(row_shape)}. Give {wanted}, or leave the labels out (for a table, "
        f"{Option('label_column', 'none')})."
    )
