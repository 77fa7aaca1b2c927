"""Compiles grammars for one tokenizer, and words llguidance's refusals."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specfleet_common.errors import RequestError, first_line, invalid, too_large
from specfleet_common.grammar.constraint import blaming
from specfleet_common.grammar.gbnf.rules import Vocabulary
from specfleet_common.model.markup import is_markup, is_web_tag

# A row holds an item for each optional property that may come next.
_LIMITS = LLParserLimits(max_items_in_row=30_000, step_max_items=200_000, verbose_errors=False)
_TOO_LARGE = re.compile(
    r"fuel|too (?:big|large|complex|many|deep)|TooComplex|limit|exceed|max is", re.IGNORECASE
)
_POSITION = re.compile(r"(?:at )?(\d+)\((\d+)\): ")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class GrammarCompiler:
    """Compiles grammars for one tokenizer, in this process and with no limit on time or memory.

    A role has its `GrammarPool` do that in a child. `tokenizer` may be what `describe` gave.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, eos_tokens: Sequence[int]) -> None:
        self.all_tokens = (1 << vocab_size) - 1
        self.vocabulary = Vocabulary(vocab_size, tuple(eos_tokens), self._find_token)
        self._tokenizer: LLTokenizer | str
        self._added_tokens: dict[str, int] = {}
        try:
            self._tokenizer, self._added_tokens = _read_tokenizer(
                describe(tokenizer), vocab_size, list(eos_tokens)
            )
        except ValueError as error:
            self._tokenizer = f"this model cannot give structured output: {error}"
        self._last: tuple[str, LLMatcher] | None = None

    @property
    def tokenizer(self) -> LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise RequestError("invalid_request", self._tokenizer)
        return self._tokenizer

    def compile(self, source: str, field: str = "grammar") -> LLMatcher:
        """Returns a matcher at its start, which shares no state with any other."""
        if not (last := self._last) or last[0] != source:
            last = self._last = source, self._build_matcher(source, field)
        return last[1].deep_copy()

    def _find_token(self, text: str) -> int | None:
        if text in self._added_tokens:
            return self._added_tokens[text]
        tokens = self.tokenizer.tokenize_str(text)
        return tokens[0] if len(tokens) == 1 else None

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


def describe(tokenizer: Any) -> str:
    """Gives a tokenizer as the JSON of a tokenizer.json, or nothing if it has no such form."""
    if isinstance(tokenizer, str):
        return tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str() if backend else ""


def failure(report: str) -> RequestError:
    """Words the report of a matcher that has failed on its way."""
    why = next(iter(report.splitlines()), "it allows no token")[:200]
    return RequestError("too_large" if _names_a_limit(why) else "invalid_request", why)


def _read_tokenizer(
    text: str, vocab_size: int, eos_tokens: list[int]
) -> tuple[LLTokenizer, dict[str, int]]:
    """Gives the tokenizer, and the ids of its added tokens by the names that it no longer knows."""
    if not eos_tokens:
        raise ValueError("it has no end-of-sequence token")
    try:
        spec = json.loads(text)
        spec["padding"] = spec["truncation"] = None
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        _free_web_tags(spec, eos_tokens)
        _hide_special_tokens(spec)
        vocab = spec["model"]["vocab"]
        ids = [*(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))]
        ids += [token["id"] for token in spec["added_tokens"]]
        size = max(vocab_size, max(ids) + 1)
        return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=eos_tokens), added
    except (LookupError, ValueError) as error:
        why = first_line(error)[:200]
        raise ValueError(f"llguidance cannot read its tokenizer ({why})") from None


def _free_web_tags(spec: dict[str, Any], eos_tokens: list[int]) -> None:
    """Makes ordinary tokens of tags such as `<table>`.

    llguidance takes any added token in angle brackets for a special one, which no text can match.
    """
    added = spec["added_tokens"]
    spec["added_tokens"] = [
        token
        for token in added
        if token["special"] or token["id"] in eos_tokens or not is_web_tag(token["content"])
    ]
    if len(spec["added_tokens"]) == len(added):
        return
    # Added tokens that the vocabulary lacks are numbered from its end, so it must hold them all.
    if isinstance(vocab := spec["model"]["vocab"], dict):
        vocab |= {token["content"]: token["id"] for token in added}
    else:
        vocab += [[token["content"], 0.0] for token in added if token["id"] >= len(vocab)]


def _hide_special_tokens(spec: dict[str, Any]) -> None:
    """Renames the special tokens, so that forced text which contains one is split as plain text."""
    renamed = {}
    for token in spec["added_tokens"]:
        name = token["content"]
        if (token["special"] or is_markup(name)) and not _BYTE_TOKEN.fullmatch(name):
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


def _refusal(text: str, field: str, is_generated: bool) -> RequestError:
    """Cuts llguidance's report, which can quote the whole grammar, down to one line."""
    lines = text.strip().splitlines() or ["cannot be compiled"]
    why = lines[0]
    place = ""
    if position := _POSITION.match(why):
        why = why[position.end() :]
        place = "" if is_generated else f"line {position[1]}, column {position[2]}: "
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
    refuse = too_large if _names_a_limit(why) else invalid
    why = why if len(why) <= 240 else f"{why[:160]}...{why[-77:]}"
    return refuse(field, place + why)


def _names_a_limit(why: str) -> bool:
    # Quoted text is the author's, and says nothing about the kind of failure.
    return bool(_TOO_LARGE.search(re.sub(r'".*"|/.*/', "", why)))
