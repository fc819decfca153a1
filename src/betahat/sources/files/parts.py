"""Blocks of delimited text, each decoded in parts on several threads."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

from betahat.sources.files.decoding import Decoded, Dialect, decode, joined
from betahat.sources.files.grid import TEXT, Types
from betahat.support.threads import available_threads, ordered_map

#: polars shares a part among its own threads. Other parts keep those busy while one is read and checked.
_FEWEST_AT_ONCE, _THREADS_TO_A_PART, _MOST_AT_ONCE = 3, 4, 6


class Part(NamedTuple):
    text: bytes
    assumed: Types
    decoded: Decoded | None


class PartDecoder:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        #: The first block, if reading stopped there, as it does once the columns' kinds are known.
        self._surveyed: Sequence[Part] = ()

    def blocks(self, texts: Iterator[bytes], types: Types, parts: int, *, is_trial: bool) -> Iterator[Sequence[Part]]:
        """So many parts at a time. The caller may revise `types` as it sees the blocks."""
        at_once = min(max(available_threads() // _THREADS_TO_A_PART, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
        paired = zip(texts, chain(self._surveyed, repeat(None)), strict=False)
        decode_part = partial(self._part, types)
        if is_trial:
            self._surveyed = list(ordered_map(decode_part, islice(paired, parts), at_once))
            if self._surveyed:
                yield self._surveyed
        self._surveyed = ()
        rest = ordered_map(decode_part, paired, at_once)
        # No name holds a block, so that its memory can serve the next.
        yield from iter(lambda: list(islice(rest, parts)), [])

    def _part(self, types: Types, pair: tuple[bytes, Part | None]) -> Part:
        (text, surveyed), assumed = pair, dict(types)
        if surveyed and (surveyed.text, surveyed.assumed) == (text, assumed):
            return surveyed
        return Part(text, assumed, decode(text, self._dialect, assumed))

    def whole(self, parts: Sequence[Part], types: Types) -> Decoded | None:
        """The block, with a column as text if any part needs that. None if some row is at fault."""
        decoded = [part.decoded for part in parts if part.decoded]
        if len(decoded) < len(parts):
            return self.of_text(b"".join(part.text for part in parts), types) if len(parts) > 1 else None
        texts = {at for at, reading in types.items() if reading.is_text}
        texts.update(*(each.columns_of_kind(text=True) & types.keys() for each in decoded))
        widened = {at: TEXT if at in texts else reading for at, reading in types.items()}
        for place, part in enumerate(parts):
            if texts & decoded[place].columns_of_kind(text=False):
                if not (again := decode(part.text, self._dialect, widened)):
                    return None
                decoded[place] = again
        return joined(decoded, types)

    def of_text(self, text: bytes, types: Types) -> Decoded | None:
        decoded = decode(text, self._dialect, types)
        return decoded and joined([decoded], types)
