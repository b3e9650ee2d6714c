"""A text file as chunks of whole lines, so that a large one is never in memory at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bs4.dammit import UnicodeDammit

from quantize_tool.inputs.messages import Notify
from quantize_tool.support.errors import InputError

CHUNK_CHARACTERS = 2**20
_SNIFFED_BYTES = 2**23
_UTF_8, _WINDOWS = "utf-8", "windows-1252"
_NOT_ASCII = bytes(range(128, 256))


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, notify: Notify) -> "TextFile":
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
            head = head.rstrip(_NOT_ASCII) if file.read(1) else head  # Not half a character.
        if not head:  # UnicodeDammit would log that it cannot decode this.
            return cls(path, _UTF_8)
        encoding = UnicodeDammit(head, user_encodings=[_UTF_8, _WINDOWS]).original_encoding
        if encoding == _WINDOWS:
            notify(f"{path} is not UTF-8, so it was read as Windows-1252.")
        return cls(
            path, encoding if encoding and encoding.startswith(("utf", _WINDOWS)) else _UTF_8
        )

    def chunks(self) -> Iterator[str]:
        """The text in chunks, in which every line ends in a line feed."""
        with self.path.open(encoding=self.encoding) as file:
            try:
                while chunk := file.read(CHUNK_CHARACTERS) + file.readline():
                    if "\0" in chunk:
                        raise self._not_text("it holds a NUL character")
                    # Joined files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
                    chunk = chunk.replace("\ufeff", "").removesuffix("\x1a")
                    yield chunk if chunk.endswith("\n") else chunk + "\n"
            except UnicodeDecodeError as error:
                raise self._not_text(f"part of it is not {self.encoding}") from error

    def first_lines(self, count: int) -> list[str]:
        """The first lines that are not blank."""
        return [line for line in next(self.chunks(), "").split("\n") if line.strip()][:count]

    def _not_text(self, cause: str) -> InputError:
        return InputError(f"{self.path} is not plain text: {cause}. Save it as text in UTF-8.")
