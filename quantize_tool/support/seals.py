"""A checksum inside a file, by which a later run knows the file as ours and as unchanged."""

import hashlib
import mmap
from pathlib import Path

_LABEL = "quantize-tool sha256 "
_DIGITS = 64
#: What a file holds, in a comment or in its metadata, until `seal` fills it in.
BLANK = _LABEL + "0" * _DIGITS
_COMMENTS = {".toml": "# {}\n", ".html": "<!-- {} -->\n", ".c": "/* {} */\n", ".h": "/* {} */\n"}


def write_sealed(path: Path, text: str, owner: str = "") -> None:
    """Write a text file that ends with its seal, as a comment."""
    # A file name in the text need not be valid UTF-8.
    text = f"{text.rstrip()}\n{_COMMENTS[path.suffix].format(BLANK)}"
    path.write_text(text, "utf-8", "replace")
    seal(path, owner)


def seal(path: Path, owner: str = "") -> None:
    """Fill in the file's BLANK. The checksum covers `owner` and all the other bytes."""
    start, digits, _ = _checksums(path, owner)
    with path.open("rb+") as stream:
        stream.seek(start)
        stream.write(digits)


def is_unchanged(path: Path, owner: str = "") -> bool:
    """Whether this is an ordinary file, just as it was when it was sealed for `owner`."""
    try:
        if path.is_symlink() or not path.is_file():
            return False
        _, digits, stored = _checksums(path, owner)
    except (OSError, ValueError):
        return False
    return digits == stored


def has_seal(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(_LABEL.encode()) >= 0


def _checksums(path: Path, owner: str) -> tuple[int, bytes, bytes]:
    """Where the digits are, what they should be, and what they are. ValueError without a seal."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (label := content.rfind(_LABEL.encode())) < 0:
            raise ValueError(f"{path} has no seal")
        start = label + len(_LABEL)
        digest = hashlib.sha256(owner.encode())
        with memoryview(content) as view:
            digest.update(view[:start])
            digest.update(view[start + _DIGITS :])
        return start, digest.hexdigest().encode(), content[start : start + _DIGITS]
