"""Compiles grammars for one tokenizer, and keeps the recent ones."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specfleet_common.errors import RequestError, first_line, invalid, too_large
from specfleet_common.grammar.constraint import blaming
from specfleet_common.grammar.openers import Openers
from specfleet_common.grammar.state import GrammarSpec, GrammarState

MAX_CACHED_GRAMMARS = 128
MAX_CACHED_BYTES = 16 * 2**20  # of source, which stands in for the size of the matchers

# A row holds an item for each optional property that may come next.
_LIMITS = LLParserLimits(max_items_in_row=30_000, step_max_items=200_000, verbose_errors=False)
_TOO_LARGE = re.compile(
    r"fuel|too (?:big|large|complex|many|deep)|TooComplex|limit|exceed|max is", re.IGNORECASE
)
_POSITION = re.compile(r"(?:at )?(\d+)\((\d+)\): ")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and caches their matchers.

    It is safe to share between threads. Compiling releases the GIL and holds no lock.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, eos_tokens: Sequence[int]) -> None:
        self._model_tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_tokens = list(eos_tokens)
        self._tokenizer: LLTokenizer | None = None
        self._openers: Openers | None = None
        self._tokenizer_lock = threading.Lock()
        self._cache: OrderedDict[str, LLMatcher] = OrderedDict()
        self._cache_lock = threading.Lock()

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                self._tokenizer = self._build_tokenizer()
            return self._tokenizer

    def start(self, spec: GrammarSpec, field: str = "grammar") -> GrammarState:
        matcher = self.compile(spec.source, field)
        if spec.is_fixed_json and self._openers is None:
            self._openers = Openers(self.tokenizer)
        openers = self._openers if spec.is_fixed_json else None
        return GrammarState(spec, matcher, spec.reasoning, openers)

    def compile(self, source: str, field: str = "grammar") -> LLMatcher:
        """Returns a matcher at its start, which shares no state with any other."""
        with self._cache_lock:
            matcher = self._cache.get(source)
            if matcher is not None:
                self._cache.move_to_end(source)
        if matcher is None:
            matcher = self._build_matcher(source, field)
            self._remember(source, matcher)
        return matcher.deep_copy()

    def _build_tokenizer(self) -> LLTokenizer:
        refused = "this model cannot give structured output"
        if not self._eos_tokens:
            raise RequestError("invalid_request", f"{refused}: it has no end-of-sequence token")
        try:
            spec = json.loads(self._model_tokenizer.backend_tokenizer.to_str())
            spec["padding"] = spec["truncation"] = None
            _hide_special_tokens(spec)
            size = max(self._vocab_size, max(self._model_tokenizer.get_vocab().values()) + 1)
            return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=self._eos_tokens)
        except (AttributeError, ValueError) as error:
            why = f"llguidance cannot read its tokenizer ({first_line(error)[:200]})"
            raise RequestError("invalid_request", f"{refused}: {why}") from None

    def _build_matcher(self, source: str, field: str) -> LLMatcher:
        with blaming(field):
            tokenizer = self.tokenizer
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        # Some empty or costly grammars show only in their first mask.
        probe = matcher.deep_copy()
        probe.compute_bitmask()
        if probe.is_error():
            raise _refusal(probe.get_error(), field, source.startswith('{"grammars": [{"name"'))
        return matcher

    def _remember(self, source: str, matcher: LLMatcher) -> None:
        with self._cache_lock:
            cache = self._cache
            cache.setdefault(source, matcher)
            while len(cache) > MAX_CACHED_GRAMMARS or sum(map(len, cache)) > MAX_CACHED_BYTES:
                cache.popitem(last=False)


def _hide_special_tokens(spec: dict[str, Any]) -> None:
    """Renames the special tokens, so that forced text which contains one is split as plain text."""
    renamed = {}
    for token in spec["added_tokens"]:
        name = token["content"]
        # llguidance takes any added token in angle brackets for a special one.
        bracketed = name.startswith("<") and name.endswith(">")
        if (token["special"] or bracketed) and not _BYTE_TOKEN.fullmatch(name):
            renamed[name] = f"<\ufdd0{token['id']}\ufdd0>"  # U+FDD0 is reserved for internal use
            token.update(content=renamed[name], special=True)
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(name, name): id_ for name, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(name, name), score] for name, score in model["vocab"]]
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if renamed.keys().isdisjoint([*pair, "".join(pair)])
        ]


def _refusal(text: str, field: str, is_regex: bool) -> RequestError:
    """Cuts llguidance's report, which can quote the whole grammar, down to one line."""
    lines = text.strip().splitlines() or ["cannot be compiled"]
    why = lines[0]
    place = ""
    if position := _POSITION.match(why):
        why = why[position.end() :]
        place = "" if is_regex else f"line {position[1]}, column {position[2]}: "
    if "regex parse error" in why:
        why = next((line[7:] for line in lines if line.startswith("error: ")), why)
        caret = next((line.index("^") for line in lines[2:3] if "^" in line), None)
        why += "" if caret is None else f" at character {caret - 3} of the regex"
    if why.startswith("NoExtension"):
        return invalid(field, f"{place}is unsatisfiable: no text matches it")
    if "limits." in why:
        return too_large(field, f"{place}is too complex to compile")
    if "u16::MAX" in why:
        return too_large(field, f"{place}has too many symbols")
    # Quoted text is the author's, and says nothing about the kind of failure.
    refuse = too_large if _TOO_LARGE.search(re.sub(r'".*"|/.*/', "", why)) else invalid
    why = why if len(why) <= 240 else f"{why[:160]}...{why[-77:]}"
    return refuse(field, place + why)
