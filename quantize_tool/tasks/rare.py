"""Score each class, label and size of object on its own, as a mean hides the loss of a rare one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.tasks.measures import Measure, Reading, by_row, percent, shares
from quantize_tool.tasks.parts import SHOWN, Part, chance_of_excess, chance_of_share

#: The shares of the float model's figure whose loss is no longer close, and is broken.
_CLOSE, _BROKEN = 0.2, 0.5
#: The chance that one row passes the limit by luck, however alike the rows seem.
_ALIKE = 0.5
_MOST_NAMED = 3
#: A breakdown shows this many members of a kind at most, each worth this many rows at least.
_MOST_SHOWN, _FEWEST_ROWS_TO_SHOW = 4, 5


@dataclass(frozen=True)
class PartKind:
    """What is told apart."""

    noun: str
    #: Empty where the user need not be told that the rows hold too few of one.
    plural: str = ""
    #: The members' names, where they are not the model's classes.
    names: tuple[str, ...] = ()
    #: The measure's name against the float model, and on labels.
    measures: tuple[str, str] = ("agreement on", "IoU of")


CLASSES, LABELS = PartKind("class", "classes"), PartKind("label", "labels")
#: Values above 0 in an output that looks like logits, and whose task is only a guess.
POSITIVE_VALUES = PartKind("positive values in column")

#: For the quantized and the float model: [rows, (hits, chances to hit), members].
Hits = dict[PartKind, tuple[Tensor, Tensor]]


def class_overlaps(found: Tensor, wanted: Tensor, classes: int) -> Tensor:
    """Each row's (intersection, union) by class. A negative number is no class."""
    found, wanted = by_row(found).cpu(), by_row(wanted).cpu()

    def count(numbers: Tensor, where: Tensor) -> Tensor:
        totals = torch.zeros(len(found), classes, dtype=torch.float64)
        where = where & (numbers >= 0) & (numbers < classes)
        return totals.scatter_add_(1, numbers.clamp(0, classes - 1), where.double())

    both, counted = count(found, found == wanted), wanted != IGNORED_LABEL
    return torch.stack([both, count(found, counted) + count(wanted, counted) - both], 1)


def label_overlaps(found: Tensor, wanted: Tensor) -> Tensor:
    """`class_overlaps` for a yes or a no on each label of the last axis."""
    parts = (x.reshape(len(x), -1, x.shape[-1]).sum(1) for x in (found & wanted, found | wanted))
    return torch.stack(list(parts), 1).cpu().double()


def sign_hits(values: Tensor, expected: Tensor) -> Hits:
    found, wanted = (by_row(x) > 0 for x in (values, expected))
    return {POSITIVE_VALUES: (label_overlaps(found, wanted), label_overlaps(wanted, wanted))}


@dataclass
class Tally:
    """The hits of one kind in one output, summed over the batches."""

    output: str
    kind: PartKind
    against_float: bool
    #: By member: both models' hits and chances, then the products of each row's for the file.
    _sums: Tensor = field(default_factory=lambda: torch.zeros(7, 0, dtype=torch.float64))

    def add(self, student: Tensor, teacher: Tensor) -> None:
        products = student.square(), student.prod(1, keepdim=True)
        sums = torch.cat([student, teacher, *products], 1).sum(0)
        width = max(sums.shape[1], self._sums.shape[1])
        new, old = (F.pad(x, (0, width - x.shape[1])) for x in (sums, self._sums))
        self._sums = new + old

    @property
    def occurring(self) -> int:
        return int((self._sums[1] + self._sums[3] > 0).sum())

    def _figures(self) -> Tensor:
        """By member: both models' shares of hits, the file's standard error, and the evidence.

        The pixels or tokens of one row fail together, so the evidence is the number of independent
        rows that the float model's hits are worth (Kish's effective size).
        """
        hits, chances, float_hits, float_chances, hit_squares, squares, products = self._sums
        share, rows = hits / chances, chances.square() / squares
        float_share = torch.ones_like(share) if self.against_float else float_hits / float_chances
        residuals = (hit_squares - 2 * share * products + share.square() * squares).clamp(min=0)
        error = (residuals * rows / (rows - 1)).sqrt() / chances
        return torch.stack([share, float_share, error, rows * float_share]).nan_to_num(0, 0, 0)

    def _name(self, number: int, class_names: Sequence[str]) -> str:
        names = self.kind.names or (class_names if len(class_names) == self._sums.shape[1] else ())
        return f"{self.kind.noun} {names[number] if names else number}"

    def suspects(self, class_names: Sequence[str], is_graded: bool, is_lenient: bool) -> list[Part]:
        """The members that dropped. `is_lenient` counts only broken ones, where labels speak."""
        found, tried, limit = [], self.occurring, _BROKEN if is_lenient else _CLOSE
        for number, (share, float_share, error, count) in enumerate(self._figures().T.tolist()):
            if not count:
                continue
            loss = 1 - share / float_share
            # Rows that each lose a like share of their pixels show it sooner than a count does.
            by_variance = chance_of_excess(loss - limit, error / float_share, int(count))
            luck = tried * min(chance_of_share(loss, limit, count), max(by_variance, _ALIKE**count))
            if luck < 1:
                hits, chances = self._sums[:2, number].tolist()
                basis = f"The file matches in {hits:,.0f} of {chances:,.0f} cases."
                found.append(
                    Part(self._reading(number, class_names, limit, is_graded), luck, basis)
                )
        return found

    def worst(self, class_names: Sequence[str]) -> list[Reading]:
        """The members that lose most, of those that have some rows."""
        share, float_share, _, count = self._figures()
        order = (share - float_share).argsort(stable=True).tolist()
        shown = [number for number in order if count[number] >= _FEWEST_ROWS_TO_SHOW]
        return [self._reading(n, class_names, _CLOSE, False) for n in shown[:_MOST_SHOWN]]

    def _reading(
        self, number: int, class_names: Sequence[str], limit: float, is_graded: bool
    ) -> Reading:
        share, float_share, error, _ = (100 * self._figures()[:, number]).tolist()
        name = f"{self.kind.measures[not self.against_float]} {self._name(number, class_names)}"
        measure = Measure(name, percent, shares(limit, _BROKEN))
        return Reading(
            self.output, measure, float_share, share, error, self.against_float, is_graded
        )

    def too_few(self, class_names: Sequence[str]) -> str:
        """A sentence on the members whose loss would not show, even if it were complete."""
        least_luck = max(self.occurring, 1) * _CLOSE ** self._figures()[3]
        numbers = torch.where(least_luck > SHOWN)[0].tolist()
        if not (numbers and self.kind.plural):
            return ""
        total = self._sums.shape[1]
        count = "each" if len(numbers) == total else f"{len(numbers):,}"
        which = f"{count} of the {total:,} {self.kind.plural}"
        if len(numbers) <= _MOST_NAMED:
            which = " and ".join(self._name(number, class_names) for number in numbers)
        them = "it" if len(numbers) == 1 else "them"
        return f"The rows hold too few of {which} to tell whether the file keeps {them}."
