"""A tokenizer as a map between tokens and bytes, which works anywhere in a text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from specfleet_common.model.card import ModelCard
from specfleet_common.model.detokenizer import Detokenizer
from specfleet_common.model.markup import is_markup

Tokens = tuple[int, ...]

_NUM_CACHED = 2**14
# Bytes that are no part of a whole character, as `surrogateescape` decodes them.
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")
_LONGEST_MATCH = 32
_SAMPLE = "Any text:\nit has CAPITALS,  spaces and {42} marks."


class Vocabulary:
    """One model's tokens. Markup tokens have names, and all others have bytes."""

    def __init__(self, card: ModelCard) -> None:
        added = card.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.size = card.vocab_size
        self.names: dict[int, str] = {
            token: one.content
            for token, one in added.items()
            if token < self.size and (one.special or is_markup(one.content))
        }
        detokenize = Detokenizer(card.tokenizer)
        self.pieces = [b"" if t in self.names else detokenize(t) for t in range(self.size)]
        # SentencePiece has a byte token and then a usual one for each letter. The later is used.
        self.by_piece = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._backend = _for_plain_text(card.tokenizer, set(self.names))
        self.encode = lru_cache(_NUM_CACHED)(self._encode)

    @property
    def keeps_text(self) -> bool:
        """Whether its tokenizer gives text back as it was. BERT's, for one, does not."""
        return self._encode_exactly(_SAMPLE) is not None

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)

    def _encode(self, text: bytes) -> Tokens:
        """Splits a part of a text, which may begin or end within a character."""
        if text.endswith(b"\n"):
            # Some tokenizers split line breaks in one way at the end, and in another before a word.
            *tokens, last = self._encode(text + b"A") or (0,)
            if self.pieces[last] == b"A":
                return tuple(tokens)
        tokens = []
        for part in filter(None, _STRAY_BYTES.split(text.decode(errors="surrogateescape"))):
            exact = None if _STRAY_BYTES.match(part) else self._encode_exactly(part)
            tokens += exact or self._longest_matches(part.encode(errors="surrogateescape"))
        return tuple(tokens)

    def _encode_exactly(self, text: str) -> list[int] | None:
        tokens: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        is_exact = max(tokens, default=0) < self.size and self.decode(tokens) == text.encode()
        return tokens if is_exact else None

    def _longest_matches(self, text: bytes) -> Iterator[int]:
        """Leaves out a byte that no token has."""
        start = 0
        while start < len(text):
            ends = range(min(len(text), start + _LONGEST_MATCH), start, -1)
            end = next((end for end in ends if text[start:end] in self.by_piece), None)
            if end:
                yield self.by_piece[text[start:end]]
            start = end or start + 1


def _for_plain_text(tokenizer: Any, markup: set[int]) -> Tokenizer:
    """Copies a tokenizer, so that it puts no space before a text, and finds no markup in it."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in spec["added_tokens"]:
        token["special"] = token["id"] in markup
    for part in ("normalizer", "pre_tokenizer"):
        spec[part] = _without_prefix(spec[part])
    backend = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    backend.encode_special_tokens = True
    return backend


def _without_prefix(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] == "Prepend":
        return None
    for key in step.keys() & {"normalizers", "pretokenizers"}:
        step[key] = list(filter(None, map(_without_prefix, step[key])))
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, value) for key, value in step.items()}
