"""Compiles grammars for one tokenizer, and keeps the recent ones."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from common.errors import RequestError


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_tokens: Sequence[int]) -> None:
        self._source = tokenizer
        self._size = max(vocab_size, len(tokenizer))
        self._eos_tokens = list(eos_tokens)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._source.backend_tokenizer.to_str(), self._size, self._eos_tokens)

    def compile(self, source: str, field: str = "grammar") -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, source, log_level=0)
        if matcher.is_error():
            raise RequestError("invalid_request", f"{field}: {matcher.get_error()}")
        return matcher
