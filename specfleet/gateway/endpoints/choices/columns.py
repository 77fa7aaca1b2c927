"""A completion's log-probabilities, which are lists side by side, with tokens known by name."""

import codecs

from specfleet_common.protocol.events import Json

_new_decoder = codecs.getincrementaldecoder("utf-8")


class Columns:
    """Writes one choice's rows as they come. `echo` is the prompt's text, if it is shown."""

    def __init__(self, echo: str, num_tops: int) -> None:
        self._echo = echo
        self._num_tops = num_tops
        self._decoder = _new_decoder(errors="replace")
        self._num_echoed = 0  # characters
        self._num_generated = 0

    def add(self, echoed: list[Json], generated: list[Json]) -> Json:
        rows = [*echoed, *generated]
        return {
            "tokens": list(map(_name, rows)),
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": list(map(self._tops, rows)),
            "text_offset": [*map(self._place_echoed, echoed), *map(self._place, generated)],
        }

    def _tops(self, row: Json) -> Json | None:
        if row["logprob"] is None:
            return None
        by_id = {one["token_id"]: one for one in [row, *row["top_logprobs"][: self._num_tops]]}
        tops: Json = {}
        for token_id, one in by_id.items():  # a vocabulary may spell one text in two ways
            name = _name(one)
            tops[f"token_id:{token_id}" if name in tops else name] = one["logprob"]
        return dict(sorted(tops.items(), key=lambda pair: -pair[1]))

    def _place_echoed(self, row: Json) -> int:
        """Finds a token in the prompt's text, which lacks a BOS or a space that was added to it."""
        offset = self._num_echoed
        text = self._decoder.decode(bytes(row["bytes"]))
        for shown in (text, text.removeprefix(" ")):
            if self._echo.startswith(shown, offset):
                self._num_echoed += len(shown)
                break
        return offset

    def _place(self, row: Json) -> int:
        """Gives the place of the character that a token begins in. A special token has no text."""
        offset = len(self._echo) + self._num_generated
        if not row.get("special"):
            self._num_generated += len(self._decoder.decode(bytes(row["bytes"])))
        return offset


def _name(row: Json) -> str:
    """Gives a token's text or, as OpenAI does for a part of a character, its bytes."""
    if row["token"].encode() == (data := bytes(row["bytes"])):
        return str(row["token"])
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
