"""Counts which tokens have followed each n-gram of some texts, and forgets a text again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from struct import Struct

LENGTHS = (1, 2, 3, 4, 8, 16)  # of the n-grams
LONGEST = LENGTHS[-1]
MAX_FOLLOWERS = 8
# A dict that grows copies itself in one step, so each holds only a part.
_NUM_SHARDS = 64
_FOLLOWER = Struct("II")  # a token and its count

Followers = dict[int, int]  # from a token to its count; the one that was last seen is last


class NgramIndex:
    """A table of counts. Adding a token, removing one or asking costs the same at any size.

    An n-gram keeps at most `MAX_FOLLOWERS` tokens, and a further one displaces the rarest. So a
    count can be too low, but never too high: a text that is removed leaves nothing behind.
    """

    def __init__(self) -> None:
        # By hash: a collision only makes a wrong guess. Followers are packed, which is smaller,
        # and keeps the garbage collector from walking the table.
        self._shards: defaultdict[int, dict[int, bytes]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._shards)

    def add(self, text: Sequence[int], start: int, end: int) -> None:
        """Counts each token of `text[start:end]` as a follower of those before it."""
        for place in range(start, end):
            token = text[place]
            alone = _FOLLOWER.pack(token, 1)
            for key in _keys_before(text, place):
                shard = self._shards[key % _NUM_SHARDS]
                if (packed := shard.get(key)) is None:
                    shard[key] = alone
                    continue
                followers = _unpack(packed)
                count = followers.pop(token, 0)
                if len(followers) == MAX_FOLLOWERS:
                    del followers[min(followers, key=followers.__getitem__)]
                followers[token] = count + 1
                shard[key] = _pack(followers)

    def remove(self, text: Sequence[int], start: int, end: int) -> None:
        """Undoes `add`."""
        for place in range(start, end):
            token = text[place]
            alone = _FOLLOWER.pack(token, 1)
            for key in _keys_before(text, place):
                shard = self._shards[key % _NUM_SHARDS]
                if (packed := shard.get(key, b"")) == alone:
                    del shard[key]
                elif token in (followers := _unpack(packed)):
                    followers[token] -= 1
                    shard[key] = _pack(followers)
                if not shard:
                    del self._shards[key % _NUM_SHARDS]

    def matches(self, recent: Sequence[int]) -> Iterator[tuple[int, Followers]]:
        """Yields each length at which the end of `recent` is known, longest first."""
        keys = _keys_before(recent, len(recent))
        for length, key in reversed(list(zip(LENGTHS, keys, strict=False))):
            if (shard := self._shards.get(key % _NUM_SHARDS)) and (packed := shard.get(key)):
                yield length, _unpack(packed)


def _keys_before(text: Sequence[int], place: int) -> list[int]:
    before = tuple(text[max(0, place - LONGEST) : place])
    return [hash(before[-length:]) for length in LENGTHS if length <= place]


def _unpack(packed: bytes) -> Followers:
    return dict(_FOLLOWER.iter_unpack(packed))


def _pack(followers: Followers) -> bytes:
    return b"".join([_FOLLOWER.pack(token, count) for token, count in followers.items() if count])
