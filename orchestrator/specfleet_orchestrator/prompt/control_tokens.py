"""Keeps users' text from becoming a control token, such as `<|im_end|>`, in a chat's prompt."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import combinations, groupby
from os.path import commonprefix
from typing import Any

from specfleet_common.model.markup import is_markup, is_web_tag

# It shows where a user's text meets other text. Only a trial rendering holds it.
_SEAM = "\U000f0002"
# transformers puts a marked token between these two.
_MARK_START, _MARK_END = "\U000f0000", "\U000f0001"
_ESCAPED_MARKS = [
    (write(_MARK_START)[1:-1], write(_MARK_END)[1:-1]) for write in (repr, json.dumps)
]


class ControlTokens:
    """A tokenizer's control tokens: the special ones, and the added ones that look like markup.

    One that a user spells out is marked, and then encoded as text. One that a template would put
    together from parts, as from `<|im_` and `end|>`, is found by a trial rendering.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        # transformers would take only the special tokens and those that the template names.
        listed = set(tokenizer.chat_control_tokens or ())
        tokens = [
            token.content
            for token in added
            if token.special
            or token.content in listed
            or (token.content.strip() and token.content in template)
            or is_markup(token.content)
        ]
        self._in_values = _any_of(tokens)
        others = (token.content for token in added if not is_web_tag(token.content))
        self._in_keys = _any_of([*tokens, *filter(str.strip, others)])
        self._parts = {
            token[start:end]
            for token in tokens
            for start, end in combinations(range(len(token) + 1), 2)
        }
        self._openers = {token[0] for token in tokens if not token[0].isalnum()}
        self._closers = {token[-1] for token in tokens if not token[-1].isalnum()}

    def mark(self, value: Any) -> Any:
        """Marks the control tokens in all of a value's strings, its keys included."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        return _map_strings(
            value,
            lambda text: mark_control_tokens(text, self._in_values),
            lambda key: mark_control_tokens(key, self._in_keys),
        )

    def unescape_marks(self, text: str) -> str:
        """Restores the marks that a template escapes when it prints in Python or in ASCII."""
        for start, end in _ESCAPED_MARKS:
            if start in text:
                marked = f"{re.escape(start)}({self._in_keys.pattern}){re.escape(end)}"
                text = re.sub(marked, f"{_MARK_START}\\1{_MARK_END}", text)
        return text

    def encode(self, marked: str) -> list[int]:
        """Tokenises a rendering of marked values."""
        from transformers.utils.chat_template_utils import encode_marked_chat

        return encode_marked_chat(self._tokenizer, marked)

    def with_seams(self, value: Any, *, are_variables: bool = False) -> Any:
        """Gives the value for a trial rendering, with a seam wherever a token could be joined.

        A variable may also be a token's middle, as `im_end` is. So may a role, but by design.
        """

        def add_seams(text: str) -> str:
            text = self._in_values.sub("?", text)
            if are_variables and (core := text.strip()) in self._parts:
                text = text.replace(core, core + _SEAM)
            for opener in self._openers:
                text = text.replace(opener, opener + _SEAM)
            for closer in self._closers:
                text = text.replace(closer, _SEAM + closer)
            return text

        # A template looks up keys such as `content`, so those must stay as they are.
        return _map_strings(
            value, add_seams, lambda key: key if key.isidentifier() else add_seams(key)
        )

    def find_joined(self, trial: str) -> str | None:
        """Finds a control token that lies across a seam of a trial rendering."""
        joined = Counter(self._in_values.findall(trial.replace(_SEAM, "")))
        return next(iter(joined - Counter(self._in_values.findall(trial))), None)


def without_marks(text: str) -> str:
    """Gives a rendering with no more tokens than it has once its marks are heeded."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    plain: str = mark_control_tokens(text, _any_of(()))  # it drops the marks that it finds
    return plain


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest token at each place."""
    return re.compile(_as_trie(sorted(set(tokens))) or "(?!)")


def _as_trie(words: list[str]) -> str:
    """Writes sorted words as nested choices. One flat choice would try thousands at each `<`."""
    if len(words) < 2:
        return re.escape("".join(words))
    start = commonprefix(words)  # noqa: RUF071 (these are no paths)
    groups = groupby((word[len(start) :] for word in words), lambda rest: rest[:1])
    choices = [_as_trie(list(group)) for _, group in groups]
    return f"{re.escape(start)}(?:{'|'.join(reversed(choices))})"  # the empty one goes last


def _map_strings(value: Any, of_text: Callable[[str], str], of_key: Callable[[str], str]) -> Any:
    of_key = cache(of_key)  # most recur

    def walk(item: Any) -> Any:
        if isinstance(item, str):
            return of_text(item)
        if isinstance(item, list):
            return list(map(walk, item))
        if not isinstance(item, dict):
            return item
        return {of_key(key): walk(member) for key, member in item.items()}

    return walk(value)
