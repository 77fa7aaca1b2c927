"""Reads the text of a GBNF grammar. A refusal names the line and the cause."""

import re
import string
import sys
from bisect import bisect_right
from functools import lru_cache

from specfleet_common.errors import ErrorCode, RequestError, did_you_mean, quote
from specfleet_common.grammar.gbnf.rules import Characters, Item, Rule, Tokens, Vocabulary, without

MAX_NESTING = 256
MAX_COUNT = 10**9

_BLANK = r"(?:\s|#[^\r\n]*+)*+"
_HEAD = re.compile(rf"\ufeff?{_BLANK}(?P<name>[\w-]++)\s*+::={_BLANK}")
_ANY_SPACE = re.compile(_BLANK)
# Outside brackets a rule ends with its line, unless the next one starts with a bar.
_SPACE_IN_RULE = re.compile(rf"{_BLANK}(?=\|)|[ \t]*+(?:#[^\r\n]*+)?")
_NUMBER = r"[0-9]{1,20}+"
_PIECE = re.compile(
    rf"""(?P<literal>"(?:\\.|[^"\\])*+")
    |(?P<set>\[(?:\\.|[^]\\])*+\])
    |(?P<token>!?<[^>]*+>)
    |(?P<name>[\w-]++)
    |(?P<count>[*+?]|\{{{_BLANK}(?P<low>{_NUMBER}){_BLANK}
        (?:(?P<comma>,){_BLANK}(?P<high>{_NUMBER})?{_BLANK})?\}})
    |[().|]""".replace("#", r"\#"),
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_IN_LITERAL = re.compile(_CHARACTER, re.DOTALL)
_IN_SET = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN_IDS = re.compile(rf"{_NUMBER}(?:-{_NUMBER})?")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in string.punctuation}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNICODE = ((0, sys.maxunicode),)
_NOT_TEXT = ((0xD800, 0xDFFF), (sys.maxunicode + 1, 2**32))
_UNREADABLE = {
    '"': "a string has no closing quote",
    "[": "a class has no closing ']'",
    "<": "a token has no closing '>'",
    "!": "'!' must come before a token, as in !<[1]>",
    "{": "a count must be {m}, {m,} or {m,n}",
    ":": "'::=' is inside a rule; look for a '(' or a last '|' that leaves the rule before open",
}


def is_gbnf(text: str) -> bool:
    return bool(_HEAD.match(text))


def read_rules(text: str, vocabulary: Vocabulary | None) -> Rule:
    """Gives the rule `root`. As in llama.cpp, a rule's last definition is the one that counts."""
    return _Reader(text.removeprefix("\ufeff"), vocabulary).read()


def refusal(line: int, why: str, code: ErrorCode = "invalid_request") -> RequestError:
    return RequestError(code, f"GBNF, line {line}: {why}")


class _Reader:
    """One pass over a grammar's text."""

    def __init__(self, text: str, vocabulary: Vocabulary | None) -> None:
        self._text = text
        self._vocabulary = vocabulary
        self._at = 0
        self._line_starts = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text))]
        self._rules: dict[str, Rule] = {}  # one that is only referred to has no alternatives

    def read(self) -> Rule:
        while self._skip(_ANY_SPACE) < len(self._text):
            if not (head := _HEAD.match(self._text, self._at)):
                found = quote(self._text[self._at : self._at + 40].splitlines()[0])
                why = f"expected a name and '::=', got {found}"
                raise self._refusal(f"{why}; a rule goes on over lines only in brackets or at '|'")
            rule = self._named(head["name"])
            rule.line = self._line
            self._at = head.end()
            self._read_body(rule)
        defined = [name for name, rule in self._rules.items() if rule.alternatives]
        for rule in self._rules.values():
            if not rule.alternatives:
                hint = did_you_mean(rule.name, defined[:1000])
                raise refusal(rule.line, f"rule {quote(rule.name)} not found{hint}")
        if "root" not in self._rules:
            raise RequestError("invalid_request", "GBNF: there is no rule named 'root'")
        return self._rules["root"]

    @property
    def _line(self) -> int:
        return bisect_right(self._line_starts, self._at)

    def _refusal(self, why: str, code: ErrorCode = "invalid_request") -> RequestError:
        return refusal(self._line, why, code)

    def _skip(self, space: re.Pattern[str]) -> int:
        if match := space.match(self._text, self._at):
            self._at = match.end()
        return self._at

    def _named(self, name: str) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule(name, self._line, [], is_group=False)
        return self._rules[name]

    def _read_body(self, rule: Rule) -> None:
        rule.alternatives = [[]]
        open_rules = [rule]  # the rule, and its groups that are not yet closed
        num_last = 0  # how many of the last items a count would apply to
        may_count = False
        while piece := _PIECE.match(self._text, self._at):
            items = open_rules[-1].alternatives[-1]
            if piece["count"]:
                if not may_count:
                    raise self._refusal(f"{quote(piece[0])} follows nothing that it could repeat")
                start = len(items) - num_last
                items[start:] = [self._repeated(rule, items[start:], piece)]
                num_last = 1
            elif piece[0] == "|":
                open_rules[-1].alternatives.append([])
            elif piece[0] == "(":
                if len(open_rules) > MAX_NESTING:
                    raise self._refusal(f"brackets are over {MAX_NESTING} deep", "too_large")
                open_rules.append(group := Rule(rule.name, self._line, [[]]))
                items.append(Item(group))
            elif piece[0] == ")":
                if open_rules.pop() is rule:
                    raise self._refusal("')' closes nothing")
                num_last = 1
            else:
                items += (new := self._items(piece))
                num_last = len(new)
            may_count = piece[0] not in ("|", "(")
            self._at = piece.end()
            self._skip(_ANY_SPACE if len(open_rules) > 1 or piece[0] == "|" else _SPACE_IN_RULE)
        if (stop := self._text[self._at : self._at + 1]) not in ("", "\r", "\n"):
            raise self._refusal(_UNREADABLE.get(stop, f"{quote(stop)} is not expected here"))
        if len(open_rules) > 1:
            raise refusal(open_rules[-1].line, "'(' is never closed")

    def _repeated(self, rule: Rule, items: list[Item], count: re.Match[str]) -> Item:
        if count[0] in _SIGNS:
            low, high = _SIGNS[count[0]]
        else:
            low = int(count["low"])
            high = int(count["high"]) if count["high"] else None if count["comma"] else low
        if high is not None and high < low:
            raise self._refusal(f"the count {{{low},{high}}} runs backwards")
        if low > MAX_COUNT:
            raise self._refusal(f"a count is over {MAX_COUNT:,}", "too_large")
        if high == 0:
            return Item(rule.group([[]]))
        atom = items[0].atom if len(items) == 1 and items[0].is_once else rule.group([items])
        return Item(atom, low, None if high and high > MAX_COUNT else high)

    def _items(self, piece: re.Match[str]) -> list[Item]:
        text = piece[0]
        if piece["name"]:
            return [Item(self._named(text))]
        if piece["token"]:
            return [Item(self._tokens(text))]
        if piece["literal"]:
            items = [_character(self._code(one)) for one in _IN_LITERAL.findall(text[1:-1])]
        elif text == ".":
            items = [Item(Characters(without(_UNICODE, _NOT_TEXT)))]
        else:
            items = self._set(text[1:-1])
        if any(item.atom == _NO_CHARACTER for item in items):
            raise self._refusal(f"{quote(text)} is unsatisfiable: no character matches it")
        return items

    def _set(self, body: str) -> list[Item]:
        spans = _IN_SET.findall(body.removeprefix("^"))
        if not spans:
            return []  # to llama.cpp, `[]` and `[^]` are the empty text
        ranges = [(self._code(low), self._code(high or low)) for low, high in spans]
        if body.startswith("^"):
            return [Item(Characters(without(_UNICODE, [*ranges, *_NOT_TEXT])))]
        return [Item(Characters(without(ranges, _NOT_TEXT)))]

    def _code(self, written: str) -> int:
        if len(written) == 1:
            return ord(written)
        if len(written) > 2:
            return int(written[2:], 16)
        if written[1] in _ESCAPES:
            return ord(_ESCAPES[written[1]])
        if num_digits := {"x": 2, "u": 4, "U": 8}.get(written[1]):
            raise self._refusal(f"the escape {written} needs {num_digits} hex digits")
        raise self._refusal(f"a backslash before {quote(written[1])} is no escape")

    def _tokens(self, text: str) -> Tokens:
        if not (vocabulary := self._vocabulary):
            return Tokens(((0, 0),))  # a client checks the rest, and leaves this to the fleet
        name = text.removeprefix("!")
        if name.startswith("<["):
            spans = name[2:-2].split(",")
            if not (name.endswith("]>") and all(map(_TOKEN_IDS.fullmatch, spans))):
                raise self._refusal(f"{quote(name)} must list token ids, as in <[1,5-9]>")
            ranges = [(int(span.split("-")[0]), int(span.split("-")[-1])) for span in spans]
            if not all(low <= high < vocabulary.size for low, high in ranges):
                why = f"must have ids below {vocabulary.size:,}, and ranges that run upwards"
                raise self._refusal(f"{quote(name)} {why}")
        elif (token := vocabulary.find(name)) is not None:
            ranges = [(token, token)]
        else:
            raise self._refusal(f"{quote(name)} is not one token of this model; text needs quotes")
        # As in llama.cpp, EOS comes where the grammar is complete, and matches no rule.
        holes = [(token, token) for token in vocabulary.eos_tokens]
        if text.startswith("!"):
            ranges, holes = [(0, vocabulary.size - 1)], ranges + holes
        if not (left := without(ranges, holes)):
            raise self._refusal(f"{quote(text)} leaves no token but EOS, which no rule can match")
        return Tokens(left)


_NO_CHARACTER = Characters(())


@lru_cache(maxsize=4096)
def _character(code: int) -> Item:
    return Item(Characters(without([(code, code)], _NOT_TEXT)))
