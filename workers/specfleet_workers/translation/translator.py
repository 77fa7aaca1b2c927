"""How the tokens of a drafter and those of a target stand to each other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from specfleet_common.errors import DrafterRefusedError
from specfleet_common.model.card import ModelCard
from specfleet_workers.translation.markup import Markup
from specfleet_workers.translation.vocabulary import Tokens, Vocabulary

# Text without spaces is cut into words of this many tokens, or a few more to end a character.
_WORD_TOKENS, _MAX_WORD_TOKENS = 8, 12
# So many of a word's last tokens may merge with the next.
_MERGING_TOKENS = 3
_NUM_CACHED_MASKS = 256


class Translator:
    """The tables for one drafter and one target.

    Text goes to the drafter a word at a time. A word is a run of the target's tokens that ends
    where all tokenizers split, mostly before a space, so later text leaves its tokens as they are.
    """

    def __init__(self, drafter: ModelCard, target: ModelCard) -> None:
        self.target_card = target
        # To the fleet, the drafter has the target's tokens.
        self.identity = replace(drafter.identity, token_map=target.identity.token_map)
        self.drafter = Vocabulary(drafter)
        self.target = Vocabulary(target)
        for card, vocabulary in ((drafter, self.drafter), (target, self.target)):
            if not vocabulary.keeps_text:
                raise DrafterRefusedError(
                    f"{drafter.identity.name} cannot draft for {target.identity.name}: their "
                    f"tokens differ, and the tokenizer of {card.identity.name} loses text, so they "
                    "cannot be translated; choose a drafter of the target's family"
                )
        self.markup = Markup(drafter, self.drafter, target, self.target)
        # For each of the drafter's tokens, the target's that it begins with, or else `target.size`.
        self.firsts = [self._first_of(token) for token in range(self.drafter.size)]
        self.first_array = np.array(self.firsts)
        self.drafter_mask = lru_cache(_NUM_CACHED_MASKS)(self._drafter_mask)

    def translate(self, tokens: Sequence[int]) -> tuple[list[int], Tokens]:
        """Gives the drafter's tokens for the whole words, and the last word, which may go on."""
        translated: list[int] = []
        start = index = 0
        while index < len(tokens):
            is_markup = tokens[index] in self.markup.to_drafter
            if is_markup or self._begins_word(tokens[index], tokens[start:index]):
                translated += self.spell(tuple(tokens[start:index]))
                start = index
            if is_markup:
                replacement, size = self.markup.translate(tokens, index)
                translated += replacement
                start = index + size
            index = max(start, index + 1)
        return translated, tuple(tokens[start:])

    def spell(self, word: Tokens) -> Tokens:
        """Gives the drafter's tokens for a word."""
        text = self.target.decode(word)
        twins = tuple(self.drafter.by_piece.get(self.target.pieces[token], -1) for token in word)
        if len(word) < 2 and -1 not in twins and not text.endswith(b"\n"):
            return twins
        spelled = self.drafter.encode(text)
        # A target that split the word in an unusual way is best followed in that.
        is_unusual = spelled != twins and -1 not in twins and self.target.encode(text) != word
        return twins if is_unusual else spelled

    def merge(self, word: Tokens, token: int) -> tuple[int, int] | None:
        """Says whether the target would write the end of `word` anew if `token` followed.

        Gives how many of the word's tokens would go, and the token that would come first.
        """
        target = self.target
        if not target.pieces[token] or self._begins_word(token, word[-1:]):
            return None
        end = word[-_MERGING_TOKENS:]
        if target.encode(target.decode(end)) != end:
            end = end[-1:]
        merged = target.encode(target.decode((*end, token)))
        for index, (old, new) in enumerate(zip(end, merged, strict=False)):
            if old != new:
                # A drafter that has the merged token, and did not choose it, may mean the split.
                is_meant = len(target.pieces[new]) > len(target.pieces[old]) and (
                    len(self.spell((new,))) == 1
                )
                return None if is_meant else (len(end) - index, new)
        return None

    def starts_of(self, token: int) -> list[Tokens]:
        """Gives the texts that the drafter passes on its way to a token, as the target's."""
        spelled = self.spell((token,))
        starts = (self.drafter.decode(spelled[:size]) for size in range(1, len(spelled)))
        return list(filter(None, map(self.target.encode, starts)))

    def token_after(self, token: int, start: bytes) -> int | None:
        """Gives the target's next token, if it splits this token of the drafter's after `start`."""
        piece = self.drafter.pieces[token]
        if len(piece) <= len(start) or not piece.startswith(start) or piece in self.target.by_piece:
            return None
        size = 0
        for part in self.target.encode(piece):
            if size == len(start):
                return part
            size += len(self.target.pieces[part])
        return None

    def _begins_word(self, token: int, word: Sequence[int]) -> bool:
        """Whether a token ends `word`, by beginning the next."""
        if not word:
            return False
        piece = self.target.pieces[token]
        # Within a run of white space, tokenizers split in different places.
        if piece[:1] == b" " and (piece[1:2].strip() or self.target.pieces[word[-1]][-1:].strip()):
            return True
        is_within_character = b"\x80" <= piece[:1] < b"\xc0"
        return len(word) >= (_MAX_WORD_TOKENS if is_within_character else _WORD_TOKENS)

    def _first_of(self, token: int) -> int:
        target = self.target
        piece = self.drafter.pieces[token]
        if token in self.markup.to_target:
            return self.markup.to_target[token]
        if piece in target.by_piece:
            return target.by_piece[piece]
        return next(iter(target.encode(piece)), target.size)

    def _drafter_mask(self, mask: int) -> int:
        """Gives the drafter's tokens that begin with one of the target's that `mask` allows."""
        size = self.target.size
        data = (mask & (1 << size) - 1).to_bytes(size // 8 + 1, "little")
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return int.from_bytes(np.packbits(bits[self.first_array], bitorder="little"), "little")
