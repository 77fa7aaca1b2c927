"""Reads Lark grammars, and refuses rules that no text could finish."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from specfleet_common.errors import ErrorCode, RequestError, first_line, quote
from specfleet_common.grammar.limits import check_depth, productive

_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*)
    |"(?:\\.|[^"\\\n])*+"?i?|/(?:\\.|[^/\\])*+/?[imslux]*
    |<[^<>\s]++>|->|%?[\w-]+|\{[\d,\s]*+\}|::|.""",
    re.VERBOSE | re.DOTALL,
)


def read_grammar(text: str, json_schema: Callable[[Any], dict[str, Any]]) -> str:
    """Checks a grammar, and returns it with each `%json` schema put through `json_schema`."""
    pieces, tokens = [], []
    for piece, token in _scan(text, json_schema):
        pieces.append(piece)
        tokens += [token] if token else []
    rules = _rules(tokens)
    check_depth({name: [used for used in body if used in rules] for name, body in rules.items()})
    if "::" not in tokens and "%lark" not in tokens:  # it cannot follow parameters or inner scopes
        _check_rules_end(rules)
    return "".join(pieces)


def as_one_terminal(text: str) -> str | None:
    """Makes a terminal of each rule. None if it is one already, or if it needs its rules."""
    pieces = list(_scan(text, lambda schema: schema))
    rules = _rules([token for _, token in pieces if token])
    names = {name: f"RULE_{place}_" for place, name in enumerate(rules) if name.islower()}
    if "start" not in names or (len(names), len(rules["start"])) == (1, 1):
        return None
    if any(piece[0] == "%" and piece != "%import" for piece, _ in pieces):
        return None
    renamed = "".join(names.get(token, piece) for piece, token in pieces)
    return f"start: {names['start']}\n" + re.sub(r"(?m)^[?!](?=RULE_)", "", renamed)


def _scan(text: str, json_schema: Callable[[Any], dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yields each piece of the source, and the token that it is, if any."""

    def refuse(why: str, code: ErrorCode = "invalid_request") -> RequestError:
        return RequestError(code, f"line {text.count(chr(10), 0, at) + 1}: {why}")

    at = 0
    while match := _TOKEN.match(text, at):
        token = match[0]
        at = match.end()
        if token in ("%json", "%regex", "%llguidance"):
            start = re.compile(r"\s*").match(text, at)
            try:
                value, end = json.JSONDecoder().raw_decode(text, start.end() if start else at)
                written = json.dumps(json_schema(value) if token == "%json" else value)
            except (ValueError, OverflowError) as error:
                raise refuse(f"{token} needs a JSON object: {first_line(error)}") from None
            except RequestError as error:
                raise refuse(str(error), error.code) from None
            # Keeps the line numbers of what follows.
            padding = "\n" * text.count("\n", at, end)
            yield f"{token} {written[:1]}{padding}{written[1:]}", '""'
            at = end
        elif len(token) > 2 and token[0] == "<":
            raise refuse(f"{quote(token)} is a special token, and a grammar describes text only")
        else:
            yield token, "" if match["skip"] else token


def _rules(tokens: list[str]) -> dict[str, list[str]]:
    lines: list[list[str]] = [[]]
    for token, following in pairwise([*tokens, ""]):
        if token != "\n":
            lines[-1].append(token)
        elif following not in ("|", "\n"):
            lines.append([])
    rules: dict[str, list[str]] = {}
    for line in lines:
        if ":" in line[1:] and not line[0].startswith("%"):
            name = line[1] if line[0] in ("?", "!") else line[0]
            rules.setdefault(name, []).extend(line[line.index(":") + 1 :])
    return rules


def _check_rules_end(rules: dict[str, list[str]]) -> None:
    """Refuses a rule whose every alternative recurses: output that entered it could never stop."""
    options: list[tuple[str, list[str]]] = []
    for name, body in rules.items():
        _add_options(name, iter(body), options)
    defined = {name for name, _ in options}
    endless = rules.keys() - productive((name, defined & {*needs}) for name, needs in options)
    if endless:
        name = next(name for name in reversed(rules) if name in endless)
        why = f"rule {quote(name)} is unsatisfiable: its recursion has no way to end"
        raise RequestError("invalid_request", why)


def _add_options(name: str, tokens: Iterator[str], options: list[tuple[str, list[str]]]) -> None:
    """Adds what each alternative cannot do without. A group counts as a rule of its own."""
    needs: list[str] = []
    options.append((name, needs))
    for token in tokens:
        if token in (")", "]"):
            break
        if token == "|":
            needs = []
            options.append((name, needs))
        elif token in ("(", "["):
            group = f"({len(options)}"
            _add_options(group, tokens, options)
            needs.append(group if token == "(" else "")
        elif token == "->":
            next(tokens, "")
        elif token in ("?", "*", "~") or re.match(r"\{\s*(0\s*[,}]|,)", token):
            needs[-1:] = [""]
        else:
            needs.append(token)
