"""Small pieces of Lark."""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"  # which holds no special token


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def marker(token_or_text: int | str) -> str:
    return f"<[{token_or_text}]>" if isinstance(token_or_text, int) else literal(token_or_text)


def one_of(terms: Iterable[str]) -> str:
    return f"({' | '.join(terms)})"


def regex(pattern: str) -> str:
    """Writes a pattern in which no slash is escaped yet."""
    return "/" + pattern.replace("/", r"\/") + "/"
