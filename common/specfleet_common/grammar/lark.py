"""Reads Lark and GBNF grammars, and refuses what llguidance would take but never finish."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from llguidance.gbnf_to_lark import GrammarParser, RegexNode, RuleRefNode, resolve

from specfleet_common.errors import ErrorCode, RequestError, first_line, quote
from specfleet_common.grammar.limits import MAX_REGEX_PARTS, check_depth, check_regex, productive

_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")
_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*)
    |"(?:\\.|[^"\\\n])*+"?i?|/(?:\\.|[^/\\])*+/?[imslux]*
    |<[^<>\s]++>|->|%?[\w-]+|\{[\d,\s]*+\}|::|.""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_NAMES = {"root": "gbnf-root", "start": "gbnf-start"}
_GBNF_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def read_grammar(text: str, json_schema: Callable[[Any], dict[str, Any]]) -> str:
    """Checks a grammar and returns it as Lark. Each `%json` schema goes through `json_schema`."""
    if _GBNF.match(text):
        text = _from_gbnf(text)
    pieces, tokens = [], []
    for piece, token in _scan(text, json_schema):
        pieces.append(piece)
        tokens += [token] if token else []
    rules = _rules(tokens)
    uses = {name: [token for token in body if token in rules] for name, body in rules.items()}
    for name, body in rules.items():
        check_regex("".join('""' if token[0] == '"' else token for token in body))
        if len(uses[name]) > MAX_REGEX_PARTS:
            why = f"rule {quote(name)} names other rules over {MAX_REGEX_PARTS:,} times"
            raise RequestError("too_large", why)
    # A bracket takes far less stack than a step from one schema to the next.
    check_depth(uses, {name: _nesting(body) / 4 for name, body in rules.items()})
    if "::" not in tokens and "%lark" not in tokens:  # it cannot follow parameters or inner scopes
        _check_rules_end(rules)
    return "".join(pieces)


def _from_gbnf(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        code = int(match[1] or match[2] or match[3] or "0", 16)
        # The converter garbles the long escapes, so they become the character or a short one.
        if code > 0xFF:
            return chr(code)
        return f"\\x{code:02x}" if match[2] or match[3] else match[0]

    try:
        text = _GBNF_ESCAPE.sub(character, text)
        text.encode()
        rules = GrammarParser().parse(text + "\n")
        if "root" not in rules:
            raise ValueError("there is no rule named 'root'")
        for rule in rules.values():
            rule.comment = ""
            nodes = [rule.alternatives]
            for node in nodes:
                nodes += node.children()
                if isinstance(node, RegexNode) and node.rx == ".":
                    node.rx = "(?s:.)"
                elif isinstance(node, RuleRefNode):
                    node.name = _GBNF_NAMES.get(node.name, node.name)
            rule.name = _GBNF_NAMES.get(rule.name, rule.name)
        # With the author's root one level down, a grammar without recursion becomes a single
        # terminal. Between terminals the lexer is greedy, which GBNF is not.
        top = GrammarParser().parse(f"root ::= {_GBNF_NAMES['root']}\n")
        rules = top | {rule.name: rule for rule in rules.values()}
        resolve(rules)
        return "\n".join(map(str, rules.values()))
    except RecursionError:
        raise
    except Exception as error:  # the converter raises bare Exceptions
        raise RequestError("invalid_request", f"GBNF: {first_line(error)[:200]}") from None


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


def _nesting(tokens: list[str]) -> int:
    steps = ((token in ("(", "[")) - (token in (")", "]")) for token in tokens)
    return max(accumulate(steps), default=0)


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
