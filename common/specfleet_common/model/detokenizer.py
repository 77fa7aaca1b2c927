"""The bytes that each token adds to the text."""

import json
import re
from functools import cache
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Detokenizer:
    """Turns a token into bytes. Not into text, because it may hold part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        decoder = self._backend.decoder
        steps = json.loads(decoder.__getstate__()) if decoder else {}
        kinds = {step.get("type") for step in [steps, *steps.get("decoders", ())]}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._detokenize(token)
        return self._known[token]

    def shown(self, token: int) -> bytes:
        """Gives a token's bytes for log-probabilities. A special one has none, so its name."""
        return self(token) or str(self._backend.id_to_token(token) or "").encode()

    def token_of(self, data: bytes) -> int | None:
        """Gives a token whose bytes are exactly these, if there is one."""
        if self._byte_level:
            pieces = [data.decode("latin-1").translate(_letters())]
        else:
            text = data.decode(errors="replace")
            pieces = [text.replace(" ", "\u2581"), text, f"<0x{data.hex().upper()}>"]
        tokens = map(self._backend.token_to_id, pieces)
        return next((token for token in tokens if token is not None and self(token) == data), None)

    def _detokenize(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None or (token in self._added and self._added[token].special):
            return b""
        if self._byte_level:
            if token in self._added:
                return piece.encode()
            return b"".join(_byte_alphabet().get(letter) or letter.encode() for letter in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space that opens a text, so the piece is decoded behind another.
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text.removeprefix("a").encode()


@cache
def _letters() -> dict[int, str]:
    return {data[0]: letter for letter, data in _byte_alphabet().items()}


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Maps a byte-level vocabulary's letters to bytes. Unprintable ones start at U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    letters = [*map(chr, printable), *(chr(256 + index) for index in range(len(others)))]
    return {letter: bytes([byte]) for letter, byte in zip(letters, printable + others, strict=True)}
