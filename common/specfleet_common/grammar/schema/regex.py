"""Rewrites a schema's ECMAScript patterns for llguidance's regex engine."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLMatcher

from specfleet_common.errors import quote
from specfleet_common.grammar.schema.node import refusal

_ANY = r"[\x{0}-\x{10FFFF}]"
# JSON writes these only as \u escapes, which are switched off. llguidance would then skip such a
# character instead of refusing it, and it lets a class with all of them match a quote too.
_CONTROLS = r"\x00-\x07\x0B\x0E-\x1F\x7F"
CONTROL = re.compile(f"[{_CONTROLS}]")
_SPACE = r"\t-\r \x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}"
# Validators disagree on these classes: what all of them match, and at least what any matches.
_CLASSES = {
    "d": ("0-9", r"\p{Nd}"),
    "w": ("0-9A-Za-z_", r"0-9A-Za-z_\x{80}-\x{10FFFF}"),
    "s": (_SPACE, _SPACE + r"\x{1C}-\x{1F}\x{85}\x{FEFF}"),
}
_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[upP]\{[^{}]{0,60}\}|"
    r"\\u\w{4}|\\x\w\w|\\c[A-Za-z]|\\."
)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\(\?P?<\w+>|\(\?:|\{{\d+(?:,\d*)?\}}|.",
    re.DOTALL,
)
# Its classes lie within each other, but hold no bare anchor, bar or round bracket.
_REWRITTEN_TOKEN = re.compile(r"\[\^|\\.|.", re.DOTALL)
# zod's ISO duration has look-aheads in the middle. This is the same language without them.
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_SECONDS = r"(\d+([.,]\d+)?S)"
_TIME = rf"(T(\d+H(\d+M)?{_SECONDS}?|\d+M{_SECONDS}?|{_SECONDS}))"
_DURATION = rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D){_TIME}?|{_TIME})$"
_MAX_WORD = 200
MAX_PATTERN_LENGTH = 8_000
MAX_PATTERNS = 16  # on one string, look-aheads included


def rewrite(pattern: str, path: str, keyword: str = "pattern") -> list[str]:
    """Returns patterns that a string must all match. Each leading look-ahead becomes one."""
    if len(pattern) > MAX_PATTERN_LENGTH or len(re.findall(r"\(\?[=!]", pattern)) >= MAX_PATTERNS:
        why = f"has over {MAX_PATTERN_LENGTH:,} characters or {MAX_PATTERNS - 1} look-aheads"
        raise refusal(path, keyword, why, "too_large")
    try:
        patterns = _split(_TOKEN.findall(_DURATION if pattern == _ZOD_DURATION else pattern))
    except ValueError as error:
        raise refusal(path, keyword, f"{error}: {quote(pattern)}") from None
    for part in patterns:
        error_text = _check(part)
        if error_text and "Unsatisfiable" not in error_text:
            why = error_text.partition("\nerror: ")[2] or error_text
            raise refusal(
                path, keyword, f"cannot be used ({why.splitlines()[0][:100]}): {quote(pattern)}"
            )
    return patterns


def as_whole_match(pattern: str) -> str:
    """Turns a rewritten pattern, which may match anywhere in a string, into one for all of it.

    An alternative with an anchor inside a group must match the whole string by itself.
    """
    options = []
    for tokens in _options(_REWRITTEN_TOKEN.findall(pattern)):
        start = "" if "^" in tokens else "(?s:.*)"
        end = "" if "$" in tokens else "(?s:.*)"
        options.append(f"{start}(?:{''.join(tokens)}){end}")
    return "|".join(options)


def matches(pattern: str, text: str) -> bool:
    """Whether the text matches. llguidance takes linear time, where `re` could backtrack."""
    return not _check(pattern, text)


@lru_cache(maxsize=256)
def are_disjoint(patterns: tuple[str, ...]) -> bool:
    """Whether llguidance can show that no name matches two of the patterns."""
    return "disjoint" not in problem({"patternProperties": dict.fromkeys(patterns, True)})


def other_than(word: str, path: str) -> str:
    """Returns a pattern for every string but `word`."""
    if len(word) > _MAX_WORD:
        why = f"excludes a string of over {_MAX_WORD} characters"
        raise refusal(path, "not", why, "too_large")
    atoms = [_literal(character) for character in word]
    return "|".join([*_not_starting(atoms), f"^{''.join(map(_writable, atoms))}{_ANY}"])


def of_length(low: int, high: int | None) -> str:
    return f"^{_ANY}{{{low},{'' if high is None else high}}}$"


@lru_cache(maxsize=256)
def _check(pattern: str, text: str | None = None) -> str:
    return problem(
        {"type": "string", "pattern": pattern} | ({} if text is None else {"const": text})
    )


def problem(schema: Mapping[str, object]) -> str:
    """Returns why llguidance refuses a schema, or an empty string."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _split(tokens: list[str]) -> list[str]:
    patterns = []
    if tokens[:1] == ["^"] and "|" not in _outermost(tokens).values():
        while tokens[1:2] in (["(?="], ["(?!"]):
            end = next((index for index in _outermost(tokens) if index > 1), 0)
            if tokens[end] != ")":
                raise ValueError("has an unclosed group")
            inner = tokens[2 + (tokens[2] == "^") : end]
            if tokens[1] == "(?!":
                patterns.append(_negative_look_ahead(inner))
            else:
                patterns.append("|".join(f"^{_text(option)}" for option in _options(inner)))
            tokens = ["^", *tokens[end + 1 :]]
    return [*patterns, _text(tokens)]


def _outermost(tokens: list[str]) -> dict[int, str]:
    """Finds the tokens outside all groups, with those groups' own brackets."""
    found = {}
    depth = 0
    for index, token in enumerate(tokens):
        depth -= token == ")"
        if depth == 0:
            found[index] = token
        depth += token.startswith("(")
    return found


def _options(tokens: list[str]) -> list[list[str]]:
    bars = [index for index, token in _outermost(tokens).items() if token == "|"]
    return [tokens[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(tokens)], strict=True)]


def _negative_look_ahead(tokens: list[str]) -> str:
    """Rewrites the forms that people use. The engine has no complement for the others."""

    def atoms(part: list[str]) -> list[str]:
        if not 0 < len(part) <= _MAX_WORD or any(t[0] in "()|*+?{^$" for t in part):
            raise ValueError("has a negative look-ahead that cannot be rewritten")
        return [_token(token, wide=True) for token in part]

    if tokens[:2] == [".", "*"]:
        banned = atoms(tokens[2:])
        first = banned[0]
        if banned == [first]:
            return f"^{_besides(first)}*$"
        if banned == [first, first]:
            return f"^(?:{_writable(first)}?{_besides(first)})*{_writable(first)}?$"
    if tokens[1:] == ["*", "$"]:
        return _besides(atoms(tokens[:1])[0] + r"\n")
    if tokens == ["$"]:
        return _besides(r"\n")
    if tokens[-1:] == ["$"]:
        word = atoms(tokens[:-1])
        longer = "^" + "".join(map(_writable, word)) + _besides(r"\n")
        return "|".join([*_not_starting(word), longer])
    return "|".join(_not_starting(atoms(tokens)))


def _not_starting(atoms: list[str]) -> list[str]:
    options = []
    start = "^"
    for atom in atoms:
        options += [f"{start}$", start + _besides(atom)]
        start += _writable(atom)
    return options


def _besides(members: str) -> str:
    return f"[^{members}{_CONTROLS}]"


def _writable(atom: str) -> str:
    return f"[{atom}--[{_CONTROLS}]]"


def _text(tokens: list[str]) -> str:
    parts = (_token(_literal(token) if CONTROL.match(token) else token) for token in tokens)
    return "".join(_writable(part) if part[0] in "[\\" else part for part in parts)


def _token(token: str, wide: bool = False) -> str:
    """Rewrites one token. `wide` is for under a negation: it matches what any validator would."""
    if token in ("(?=", "(?!", "(?<=", "(?<!"):
        raise ValueError("has a look-around, which is supported only right after a leading ^")
    if token in (r"\b", r"\B"):
        raise ValueError("has a word boundary, which is not supported")
    if token in (r"\A", r"\Z", r"\z"):
        return "^" if token == r"\A" else "$"
    if token.startswith("(?"):
        return "(?:"
    if token == ".":
        return r"[^\n]" if wide else r"[^\n\r\x{2028}\x{2029}]"
    if token.startswith("["):
        return _class(token, wide)
    if token.startswith("\\"):
        return _escape(token, wide)
    return _literal(token) if token in "{}]" or (wide and len(token) == 1) else token


def _class(token: str, wide: bool) -> str:
    members = _MEMBER.findall(token[1:])
    if members[-1:] != ["]"]:
        raise ValueError("has an unclosed character class")
    negated = members[0] == "^"
    members = members[negated:-1]
    if not members:
        return _ANY if negated else f"[^{_ANY}]"
    parts = [_escape(m, wide != negated) if m[0] == "\\" else _literal(m) for m in members]
    if not negated and any(m in members and m.upper() in members for m in (r"\s", r"\d", r"\w")):
        return _ANY
    index = 1
    while index < len(parts) - 1:
        ends = parts[index - 1], parts[index + 1]
        if members[index] == "-" and all(end.startswith(r"\x") for end in ends):
            parts[index] = "-"
            index += 2
        index += 1
    return f"[{'^' * negated}{''.join(parts)}]"


def _escape(token: str, wide: bool) -> str:
    letter, rest = token[1:2], token[2:]
    if not letter:
        raise ValueError("ends in a backslash")
    if letter.lower() in _CLASSES:
        negated = letter.isupper()
        return f"[{'^' * negated}{_CLASSES[letter.lower()][wide != negated]}]"
    if letter in "pP":
        return f"[{token}]"
    if letter in "123456789k":
        raise ValueError("has a back-reference, which is not supported")
    if letter in "ux" and rest:
        try:
            pair = len(rest) == 10 and rest[4] == "\\"
            code = ord(json.loads(f'"{token}"')) if pair else int(rest.strip("{}"), 16)
        except ValueError:
            raise ValueError(f"has the bad escape {token}") from None
        if 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"has the lone surrogate {token}")
        return f"\\x{{{code:X}}}"
    if letter == "c" and rest:
        return _literal(chr(ord(rest) % 32))
    controls = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
    if letter.isascii() and letter.isalpha() and letter not in controls:
        raise ValueError(f"has the unknown escape {token}")
    return _literal(controls.get(letter, letter))


def _literal(character: str) -> str:
    return f"\\x{{{ord(character):X}}}"
