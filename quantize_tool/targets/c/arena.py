"""Place the buffers in one arena, so that those that are never needed together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantize_tool.targets.c.calls import CCall
from quantize_tool.targets.c.tensors import Buffer


@dataclass(frozen=True)
class Arena:
    """Offsets and the size count floats."""

    offsets: dict[Buffer, int]
    words: int


@dataclass(eq=False)
class _Block:
    """Room for one buffer, and for those that overwrite it, from one call to another."""

    words: int
    first: int
    last: int


def plan_arena(calls: Sequence[CCall]) -> Arena:
    """The smallest of a few greedy placements."""
    blocks = _blocks(calls)
    distinct = list(dict.fromkeys(blocks.values()))
    orders = (
        sorted(distinct, key=lambda block: -block.words),
        sorted(distinct, key=lambda block: -block.words * (block.last - block.first + 1)),
        distinct,
    )
    arenas = (
        Arena(
            {buffer: offsets[block] for buffer, block in blocks.items()},
            max((offset + block.words for block, offset in offsets.items()), default=0),
        )
        for offsets in map(_first_fit, orders)
    )
    return min(arenas, key=lambda arena: arena.words)


def _blocks(calls: Sequence[CCall]) -> dict[Buffer, _Block]:
    last_use = {x.buffer: number for number, call in enumerate(calls) for x in call.tensors}
    blocks: dict[Buffer, _Block] = {}
    for number, call in enumerate(calls):
        for buffer in (x.buffer for x in call.tensors):
            if buffer in blocks or not buffer.is_in_arena:
                continue
            spent = [old for old in _overwritable(call, buffer) if last_use[old] == number]
            blocks[buffer] = blocks[spent[0]] if spent else _Block(buffer.words, number, number)
            blocks[buffer].last = last_use[buffer]
    return blocks


def _overwritable(call: CCall, buffer: Buffer) -> list[Buffer]:
    """The buffers that the call reads only at the place where it then writes `buffer`."""
    if not call.results or (y := call.results[0]).buffer is not buffer or buffer.element != "float":
        return []
    return [
        x.buffer
        for x in call.overwritable
        if x.buffer.is_in_arena
        and x.buffer.element == "float"
        and x.lies_like(y)
        and all(other == x for other in call.operands if other.buffer is x.buffer)
    ]


def _first_fit(blocks: Sequence[_Block]) -> dict[_Block, int]:
    offsets: dict[_Block, int] = {}
    for block in blocks:
        taken = sorted(
            (offset, offset + other.words)
            for other, offset in offsets.items()
            if other.first <= block.last and block.first <= other.last
        )
        offsets[block] = 0
        for start, end in taken:
            if offsets[block] + block.words > start:
                offsets[block] = max(offsets[block], end)
    return offsets
