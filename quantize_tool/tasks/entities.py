"""The entities that a sequence of tags marks, by the rules of conlleval and seqeval."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_PREFIXED = re.compile(r"([BIMESLU])[-_](.+)")
_SUFFIXED = re.compile(r"(.+)[-_]([BIMESLU])")
_OUTSIDE = "O"


class Entity(NamedTuple):
    #: A place in `TagScheme.kinds`.
    kind: int
    #: Its first and its last word.
    first: int
    last: int


class TagScheme:
    """What each of a model's classes says about an entity: IOB, IOBES, BMES, BILOU or bare names.

    Args:
        names: The classes.
        untagged: The class that marks nothing, if none is called O.
    """

    def __init__(self, names: Sequence[str], untagged: int | None) -> None:
        # A model of one kind of entity may call its classes B, I and O.
        if "B" in names and set(names) <= set("BIMESLUO"):
            names = [name if name == _OUTSIDE else f"{name}-entity" for name in names]
        marking = [name for name in names if name != _OUTSIDE]
        if all(map(_SUFFIXED.fullmatch, marking)) and not all(map(_PREFIXED.fullmatch, marking)):
            names = [_SUFFIXED.sub(r"\2-\1", name) for name in names]
        parts = [_PREFIXED.fullmatch(name) for name in names]
        # Beside an O, a run of a bare name is one entity. A part of speech is of one word.
        bare = "I" if _OUTSIDE in names else "S"
        self._prefixes = [part[1] if part else bare for part in parts]
        kinds = [part[2] if part else name for part, name in zip(parts, names, strict=True)]
        outside = names.index(_OUTSIDE) if _OUTSIDE in names else untagged
        self.kinds = tuple(dict.fromkeys(k for tag, k in enumerate(kinds) if tag != outside))
        self._kinds = [None if t == outside else self.kinds.index(k) for t, k in enumerate(kinds)]

    def entities(self, tags: Sequence[int]) -> set[Entity]:
        """An inside tag that continues nothing starts an entity too."""
        found: list[Entity] = []
        open_kind = None
        for word, tag in enumerate(tags):
            kind, prefix = self._kinds[tag], self._prefixes[tag]
            if kind is not None and kind == open_kind and prefix in "IMEL":
                found[-1] = found[-1]._replace(last=word)
            elif kind is not None:
                found.append(Entity(kind, word, word))
            open_kind = kind if prefix in "BIM" else None
        return set(found)
