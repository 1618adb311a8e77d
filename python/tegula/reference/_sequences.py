"""What sequence boundaries and slots mean, for the convolution and the scan."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """The tokens of one sequence."""

    row: int
    begin: int
    end: int
    first: int
    """The entry of its initial state. One that is out of range means none."""
    last: int
    """Likewise for its final state."""
    is_listed: bool = True
    """False before the first of `cu_seqlens`, and after the last."""


def pieces(
    batch: int,
    length: int,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    initial_slots: Tensor | None,
    final_slots: Tensor | None,
) -> Iterator[Piece]:
    if cu_seqlens is not None:
        for number, (begin, end) in enumerate(pairwise([0, *cu_seqlens.tolist(), length]), start=-1):
            yield Piece(0, begin, end, number, number, is_listed=0 <= number < len(cu_seqlens) - 1)
    elif seq_idx is None:
        yield from (Piece(row, 0, length, row, row) for row in range(batch))
    else:
        for row, labels in enumerate(seq_idx.reshape(batch, length).tolist()):
            end = 0
            runs = [(label, len(list(run))) for label, run in groupby(labels)]
            for label, count in runs or [(-1, 0)]:  # An empty row has no value to look a slot up by.
                begin, end = end, end + count
                first = label if initial_slots is not None else row if begin == 0 else -1
                last = label if final_slots is not None else row if end == length else -1
                yield Piece(row, begin, end, first, last)


def state_of(states: Tensor | None, slots: Tensor | None, entry: int, pad_slot: int) -> Tensor | None:
    """The state that an entry names, as a view of its pool."""
    if states is None or not 0 <= entry < len(states if slots is None else slots):
        return None
    if slots is None:
        return states[entry]
    slot = int(slots[entry])
    return states[slot] if 0 <= slot < len(states) and slot != pad_slot else None
