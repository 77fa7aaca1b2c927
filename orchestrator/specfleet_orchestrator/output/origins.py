"""Where each token of the output came from, and how much text it stands for."""

from dataclasses import dataclass

from specfleet_orchestrator.output.text import OutputText


@dataclass
class TokenOrigin:
    """One token's source, the pass that it came with or after, and the characters that it adds."""

    source: str
    target_pass: int
    text_length: int = 0
    reasoning_length: int = 0


class OriginLog:
    """The origins of the tokens that are not yet sent.

    It measures text before anything is held back, since a stop string or a tool call only delays
    or cuts off the text's end. A character counts for the token that completes it.
    """

    def __init__(self, prompt_end: bytes) -> None:
        self._text = OutputText((), prompt_end)
        self._reasoning = OutputText(())
        self._unsent: list[TokenOrigin] = []

    def add(self, source: str, target_pass: int) -> None:
        self._unsent.append(TokenOrigin(source, target_pass))

    def measure(self, reasoning: bytes, text: bytes) -> None:
        """Takes the bytes of the token that was added last."""
        origin = self._unsent[-1]
        origin.reasoning_length = _count_characters(self._reasoning, reasoning)
        origin.text_length = _count_characters(self._text, text)

    def take(self) -> list[TokenOrigin]:
        origins, self._unsent = self._unsent, []
        return origins


def _count_characters(text: OutputText, data: bytes) -> int:
    text.add(data)
    return len(text.take(final=True))
