"""Lets the words of a rule share the terminals that they start with.

Words that had to be cut are alternatives of the parser, and it would take up every one of them
wherever a word can begin. `a b | a c | d` becomes `a (b | c) | d`.
"""

from collections import defaultdict

from specfleet_common.grammar.gbnf.symbols import Productions, Symbol, Symbols

_MIN_WORDS = 8  # fewer cost the parser less than another rule would
_MAX_DEPTH = 32


def share_prefixes(rules: Productions) -> None:
    """Rewrites the rules in place. A word is an alternative that has only terminals."""
    queue = [(name, 0) for name in rules]
    for name, depth in queue:  # grows as it goes
        words: dict[Symbol, list[Symbols]] = defaultdict(list)
        kept = []
        for symbols in rules[name]:
            if len(symbols) > 1 and not any(symbol.name in rules for symbol in symbols):
                words[symbols[0]].append(symbols[1:])
            else:
                kept.append(symbols)
        if depth == _MAX_DEPTH or sum(map(len, words.values())) < _MIN_WORDS:
            continue
        for first, endings in words.items():
            if len(endings) == 1:
                kept.append((first, *endings[0]))
                continue
            rest = f"w{len(rules)}"
            rules[rest] = endings
            kept.append((first, Symbol(rest)))
            queue.append((rest, depth + 1))
        rules[name] = kept
