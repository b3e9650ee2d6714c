"""A run's files wait in a private folder, and are published last and together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.translation import Translator
from quantize_tool.outputs.checkpoint_file import write_checkpoint
from quantize_tool.outputs.output_files import SUFFIXES, OutputFiles, Role
from quantize_tool.report.changed_rows import ChangedRow
from quantize_tool.report.distributions import Distribution
from quantize_tool.report.layers import summarise
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render, render_rows
from quantize_tool.run.store import Store
from quantize_tool.runtime.library import MISSING, find_library
from quantize_tool.runtime.reader import stored_files
from quantize_tool.support import seals
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import Move, explaining_full_disk, move_together, scratch_folder
from quantize_tool.support.folders import drafted_folder, free_folder
from quantize_tool.targets.target import Draft
from quantize_tool.validation.checks import Validation

#: What describes one main file, and so goes with it.
_PAGES: tuple[Role, ...] = ("report", "rows")


class Drafts:
    """The files of one run, until they are published."""

    def __init__(self, outputs: OutputFiles, held: ExitStack) -> None:
        self.outputs, self._held = outputs, held
        self._folder = folder = held.enter_context(scratch_folder(outputs.main.parent))
        self.main, self.companion = folder / outputs.main.name, outputs.companion_name()
        self._sides: dict[Role, Path] = {}
        self._pretrained: tuple[Path, Mapping[str, bytes]] | None = None

    def main_draft(
        self, allowance: int | None = None, translator: Translator | None = None
    ) -> Draft:
        """Where a target is to write the main file."""
        return Draft(self.main, allowance, self.companion, translator or Translator())

    @cached_property
    def scratch(self) -> Path:
        """A folder for files that are only measured, which goes with the drafts."""
        return self._held.enter_context(scratch_folder())

    def add_text(self, role: Role, text: str) -> None:
        with explaining_full_disk(self.outputs.main.parent):
            seals.write_sealed(self._draft(role), text, self.outputs.owner(role))
        self._sides[role] = self._draft(role)

    def add_checkpoint(self, model: QuantizedModel) -> None:
        draft, owner = self._draft("checkpoint"), self.outputs.owner("checkpoint")
        write_checkpoint(model, draft, self.outputs.main.parent, owner)
        self._sides["checkpoint"] = draft

    def add_pretrained(self, folder: Path, files: Mapping[str, bytes]) -> None:
        self._pretrained = folder, files

    def keep_checkpoint(self) -> Path:
        """Move the checkpoint of a run that has failed to its state folder."""
        Store(self.outputs.state).create()
        return self._sides["checkpoint"].replace(self._in_state().place("checkpoint"))

    def outcome(self, model: QuantizedModel, validation: Validation, label: str = "") -> Outcome:
        """What is known once the main file is drafted. `label` names the scheme."""
        layers, target = summarise(model), self.outputs.target
        lacks_kernels = target.needs_kernels and not find_library()
        return Outcome(
            label or ", ".join(dict.fromkeys(layer.scheme for layer in layers.layers)),
            layers,
            validation,
            {},
            target.size(self.main, validation),
            notes=(*layers.notes, *validation.notes, *[MISSING] * lacks_kernels),
            target=target.name,
        )

    def publish_with_report(
        self,
        outcome: Outcome,
        distributions: Mapping[str, Distribution],
        rows: Sequence[ChangedRow] = (),
    ) -> Outcome:
        """Publish everything. The result lists the files, and notes those with another name."""
        outputs = self.outputs
        roles = *self._sides, *_PAGES[: 1 + bool(rows)]
        places = {role: outputs.place(role) for role in roles}
        main_role = "source" if outputs.target.is_source else "onnx"
        named = self._header() | places
        files = {main_role: str(outputs.main)} | {role: str(path) for role, path in named.items()}
        notes = [outputs.why_elsewhere(role, path) for role, path in named.items()]
        with ExitStack() as held:
            folder_moves = []
            if self._pretrained:
                wanted, contents = self._pretrained
                folder = free_folder(wanted, contents)
                folder_moves = held.enter_context(drafted_folder(folder, contents))
                files["pretrained"] = str(folder)
                if folder != wanted:
                    notes.append(
                        f"{wanted} holds files that quantize-tool did not write, or that have "
                        f"changed since, so it was left as it is. The new folder is {folder}."
                    )
            outcome = replace(outcome, files=files, notes=(*outcome.notes, *filter(None, notes)))
            self.add_text("report", render(outcome, distributions))
            if rows:
                self.add_text("rows", render_rows(outcome, rows))
            move_together([*self._moves(places), *folder_moves])
        Store(outputs.state).remove(keep_work=True)  # It may have held only a kept checkpoint.
        return outcome

    def publish(self) -> list[str]:
        """Publish the main file alone. Returns the note on a header with another name."""
        notes = [self.outputs.why_elsewhere(*header) for header in self._header().items()]
        move_together(self._moves({}))
        return [note for note in notes if note]

    def _moves(self, places: Mapping[Role, Path]) -> list[Move]:
        """In such an order that no page ever stands beside another file than it describes."""
        outputs = self.outputs
        outputs.check()
        is_source = outputs.target.is_source
        companions = [self._folder / self.companion] if is_source else stored_files(self.main)[1:]
        if companions and outputs.companion_name() != self.companion:
            raise InputError(
                f"The files beside {outputs.main} changed during the run, so none is replaced. "
                "Run the command again."
            )
        moves = [Move(file, outputs.main.with_name(file.name)) for file in (*companions, self.main)]
        moves += [Move(self._sides[role], place) for role, place in places.items()]
        pages = [file for role in _PAGES for file in outputs.earlier(role)]
        others = (*self._header(), *places)
        stale = {file for role in others for file in outputs.earlier(role)}
        stale |= {*outputs.earlier_data()}
        if "checkpoint" in places:
            stale |= {*self._in_state().earlier("checkpoint")}
        stale -= {*pages, *(move.destination for move in moves)}
        first, last = ([Move.removal(f, self._folder) for f in each] for each in (pages, stale))
        return [*first, *moves, *last]

    def _header(self) -> dict[Role, Path]:
        is_source = self.outputs.target.is_source
        return {"header": self.outputs.main.with_name(self.companion)} if is_source else {}

    def _draft(self, role: Role) -> Path:
        return self._folder / f".{role}{SUFFIXES[role]}"

    def _in_state(self) -> OutputFiles:
        return replace(self.outputs, main=self.outputs.state / self.outputs.main.name)


@contextmanager
def drafting(outputs: OutputFiles) -> Iterator[Drafts]:
    """Whatever the block has not published is gone after it."""
    outputs.check()
    with ExitStack() as held:
        yield Drafts(outputs, held)
