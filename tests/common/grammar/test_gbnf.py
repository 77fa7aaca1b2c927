"""GBNF takes the texts that it does in llama.cpp, no more and no fewer."""

import json
import random
from functools import cache
from itertools import product

import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chaos.grammars.rules import Part, derives, spell_rules
from specfleet_common.errors import RequestError
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.gbnf import cuts, linear
from tests.support.models import EOS, byte_level_tokenizer

BYTES = LLTokenizer("byte")
LETTERS = "abéè"  # the last two start with the same byte


def source_of(grammar, vocabulary=None):
    return translate(Constraint("grammar", "grammar", grammar), vocabulary)


def taken(grammar, texts):
    matcher = LLMatcher(BYTES, source_of(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    whole = {text: [*text.encode(), BYTES.eos_token] for text in texts}
    return [text for text in texts if matcher.validate_tokens(whole[text]) == len(whole[text])]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            'root ::= sum "=" atom "\\n"\nsum ::= atom ("+" atom)?\n'
            'atom ::= digits | "(" sum ")"\ndigits ::= [0-9] [ \\n]*',
            ["1+2=3\n", "1\n+(2 )=3 \n\n"],
            ["1+2=3", "1+2=3\n "],
        ),
        ('root ::= "(" root ")" | w k\nw ::= [a-z]+\nk ::= "s" root?', ["(ass)", "asbs"], ["s"]),
        ('root ::= "a" root "b" | "aab" "c"', ["aaabcb", "aabc"], ["aab"]),
        ('root ::= "(" root ")" | "é"* root? "è"', ["ééè", "(è)"], ["é"]),
        ('root ::= t t | "(" root ")"\nt ::= "a"+', ["aa", "(aaa)"], ["a"]),
        ('root ::= (t | "(" root ")"){2,}\nt ::= "a"+', ["aa", "a(aa)"], ["a"]),
        ('root ::= (t "," | "." t | "(" root ")")*\nt ::= "a"+', [".aa,"], [".a,"]),
        ('root ::= "north"\n     | "south"\n', ["north", "south"], [""]),
        ('root ::= "a" # one\n\n  # two\n  | "b" |\n "c"', ["a", "b", "c"], [""]),
        ('root ::=\n  | "a"\n  | "b"', ["", "a", "b"], ["ab"]),
        ('root ::= ( | "a" | ) () "" [] "b" |', ["", "b", "ab"], ["a"]),
        ('\ufeff# c\r\nroot ::= a\r\n | "b"\r\na ::= "a" # c\rb ::= "c"', ["a", "b"], ["c"]),
        (r"root ::= [a\-c] [+-] [-x] [\]\[\\^]", ["-+-]", "a-x^", "c--\\"], ["b+-]"]),
        ("root ::= [a&&b~~/[:] [^^#]", ["&a", "~/", "[\n"], ["a^", "a#", "ca"]),
        (r"root ::= [z-ab] [\x00-\U00FFFFFF]", ["b\U0010ffff"], ["aa", "za"]),
        (r'root ::= "\x7f\xe9\u4e2d\U0001F336\t\"\\#/\[\-"', ['\x7fé中🌶\t"\\#/[-'], [""]),
        (r'root ::= "\\u0041" "\."', ["\\u0041."], ["A."]),
        ('root ::= "a\nb" . .', ["a\nb\n🌶"], ["a\nb🌶"]),
        ('root ::= "ab"{2} "c"{ 1 , 2 } "d"{2,} "e"{0}', ["ababcdd"], ["abbcdd", "ababcdde"]),
        ('root ::= "a"{2}+? "b" *', ["", "aaaab"], ["a", "aaab"]),
        (
            'root ::= start a-b a_b aB A-B 1\nstart ::= "0" start?\na-b ::= "1"\na_b ::= "2"\n'
            'aB ::= "3"\nA-B ::= "4"\n1 ::= "5"',
            ["0012345"],
            ["011115"],
        ),
        ('root ::= "a"\nroot ::= "b"\nunused ::= "c" unused', ["b"], ["a"]),
        ('root ::= root "+" [0-9] | [0-9]', ["1+2+3"], ["1+"]),
        ("root ::= " + '("a" ' * 200 + ")?" * 200, ["", "a" * 200], ["a" * 201]),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "",
)
def test_a_grammar_takes_its_texts(grammar, good, bad):
    assert taken(grammar, good + bad) == good


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ('a ::= "x', "no closing quote"),
        ("a ::= [x", "no closing ']'"),
        ('a ::= ("x"\n"y"', "'(' is never closed"),
        ('a ::= "x")', "')' closes nothing"),
        (r"a ::= [\d]", "'d' is no escape"),
        (r'a ::= "\u12"', "needs 4 hex digits"),
        (r'a ::= "\ud800"', "no character matches"),
        ("a ::= [z-a]", "no character matches"),
        ('a ::= * "x"', "follows nothing"),
        ('a ::= "x"{,2}', "a count must be"),
        ('a ::= "x"{3,2}', "runs backwards"),
        ("a ::= 'x'", "is not expected"),
        ('a = "x"', "expected a name and '::='"),
        ('"x"', "goes on over lines only"),
        ('a ::= "x" b ::= "y"', "'::=' is inside a rule"),
        ("a ::= rot", "rule 'rot' not found; did you mean 'root'?"),
        ('a ::= "x" a', "rule 'a' is unsatisfiable"),
        ("a ::= <no such>", "not one token"),
        ("a ::= <[1,]>", "must list token ids"),
        ("a ::= <[9999]>", "ids below"),
        ("a ::= <|im_end|>", "no token but EOS"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(rule, words):
    with pytest.raises(RequestError) as caught:
        source_of(f"# first\r\nroot ::= a\n{rule}", with_tokens()[1].vocabulary)
    assert caught.value.code == "invalid_request"
    assert str(caught.value).startswith("grammar: GBNF, line 3: ")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "body", ['"a"' + "?" * 5000, "(" * 300 + ")" * 300, '"a"{9999999999}'], ids=len
)
def test_what_llguidance_could_not_survive_is_too_large(body):
    with pytest.raises(RequestError, match="line 1") as caught:
        source_of(f"root ::= {body}")
    assert caught.value.code == "too_large"


@cache
def with_tokens():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<a>", "</a>"])
    return tokenizer, GrammarCompiler(tokenizer, len(tokenizer), [EOS])


def test_tokens_are_matched_by_name_by_id_and_by_exclusion():
    tokenizer, compiler = with_tokens()
    opener, closer = tokenizer.encode("<a></a>")

    def allowed_after(grammar, text):
        matcher = compiler.compile(source_of(grammar, compiler.vocabulary))
        assert matcher.consume_tokens(tokenizer.encode(text))
        return {token for token, bias in enumerate(matcher.compute_logit_bias()) if bias}

    for start, end in (("<a>", "</a>"), (f"<[{opener}]>", f"<[{closer}]>")):
        grammar = f'root ::= "x"+ {start} !{end}* {end} "y"?'
        assert allowed_after(grammar, "x") == {opener, *tokenizer.encode("x")}
        assert allowed_after(grammar, "x<a>red<a>") == set(range(len(tokenizer))) - {EOS}
        assert allowed_after(grammar, "x<a>red</a>") == {EOS, *tokenizer.encode("y")}
    assert allowed_after("root ::= <[70,80-82]>", "") == {70, 80, 81, 82}


@pytest.mark.parametrize(
    "content", ["(text | root)*", "(part space)*", "(space part)+", "part (space part)*"]
)
def test_a_loop_that_can_follow_itself_stays_a_terminal_if_its_runs_merge(content):
    grammar = f"""root ::= "<" {content} ">"
        part ::= text | root
        text ::= ([^<> ] | "&gt;")+
        space ::= " "*"""
    matcher = LLMatcher(BYTES, source_of(grammar), log_level=0)
    assert matcher.consume_tokens(list(b"<<b>" + b"a" * 5000 + b">")), matcher.get_error()
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    "content", ["space (text | root)* space", "(text | root space)+", "(space text? | root)* space"]
)
def test_a_cut_loop_within_a_loop_takes_a_long_text(content):
    grammar = f'root ::= "<" {content} ">"\ntext ::= [^<>]+\nspace ::= " "*'
    text = "<a<b> " + "a b" * 2000 + ">"
    assert taken(grammar, [text, text + ">"]) == [text]


def test_a_long_chain_of_rules_within_a_loop_does_not_overflow_the_compilers_stack():
    chain = "".join(f'a{n} ::= (((a{n + 1} | "x") | "x") | "x") | "x"\n' for n in range(400))
    grammar = f'root ::= a0\n{chain}a400 ::= "(" a0* "b)" | [ab]+'
    assert taken(grammar, ["(ab)", "(a)"]) == ["(ab)"]


def test_only_the_terminals_that_greed_would_harm_are_cut():
    grammar = 'root ::= item "\\n"\nitem ::= "<" [^>]* ">" [\\n]* | "[" item "]"'
    lark = json.loads(source_of(grammar))["grammars"][0]["lark_grammar"]
    (whole,) = [line for line in lark.splitlines() if "*" in line]
    assert whole[0].isupper()
    assert r"\x{3d}" in whole
    assert {line[0].islower() for line in lark.splitlines() if r"\x{a}-\x{a}" in line} == {True}


@pytest.mark.parametrize("body", ["[^<] text | ", "([^<] text)?", "[^<] text?"])
def test_a_rule_that_repeats_by_ending_in_itself_takes_a_long_text(body):
    grammar = f'root ::= "<" root ">" | "<" text "<"\ntext ::= ({body})'
    matcher = LLMatcher(BYTES, source_of(grammar), log_level=0)
    assert matcher.consume_tokens(list(b"<" + b"a" * 5000)), matcher.get_error()
    assert matcher.compute_logit_bias()[ord("<")]


XML = 'root ::= "<" ws part (ws part)* ws ">"\npart ::= text | root\ntext ::= [^<>]+'
LIST = 'root ::= "<" v ">"\nv ::= text | "<" ws v (ws "," ws v)* ws ">"\ntext ::= [^<>]+'
SUM = 'root ::= "<" e ">"\nt ::= [^<>]+ | root\ne ::= '
AMBIGUOUS = {
    "parts": XML,
    "items": LIST,
    "escapes": LIST.replace("[^<>]+", 'c+\nc ::= [^<>&] | "&lt;"'),
    "two or more": LIST.replace("]+", "]{2,}"),
    "few items": LIST.replace("v)*", "v){0,20}"),
    "many items": LIST.replace("v)*", "v){0,500}"),
    "loop": SUM + 't (ws "," ws t)*',
    "left": SUM + 'e ws "," ws t | t',
    "right": SUM + 't rest\nrest ::= "," ws e | ""',
    "both": SUM + 'e ws "," ws e | t',
    "paired": 'root ::= "<" e+ ">"\ne ::= [^<>]+ | "," e+ "," | root',
    "paired alone": 'root ::= "<<" e ">>"\ne ::= [^<>]+ | "ab" e+ ","',
    "in brackets": 'root ::= "<" (e)+ ">"\ne ::= (([^<>]+) | "," (e)+ "," | root)',
}


def strict_matcher(grammar):
    """Has room for so few items that it fails at once if they grow with the text."""
    limits = LLParserLimits(max_items_in_row=400)
    return LLMatcher(BYTES, source_of(grammar + '\nws ::= " "*'), log_level=0, limits=limits)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_many_ways_to_split_a_text_do_not_add_to_the_parsers_items(name):
    matcher = strict_matcher(AMBIGUOUS[name])
    assert matcher.consume_tokens(list(b"<<" + b"ab c, " * 500 + b"de>>")), matcher.get_error()
    assert matcher.is_accepting()


def test_a_long_count_of_a_class_that_takes_its_separator_stays_greedy():
    grammar = 'root ::= "<" v ("," v)* ">"\nv ::= [^<>]{1,%d} | root'
    texts = ["<ab,cd>", "<" + "a" * 15 + "," + "b" * 15 + ">", "<a,<b>>"]
    assert taken(grammar % 20, texts) == texts
    assert taken(grammar % 21, texts) == texts[:1]
    assert taken(grammar.replace("^<>", "^<>,") % 21, texts) == texts


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= e+\ne ::= [^<]+ | "*" e+ "*" | "<" e+ ">"', ["*<*a>*"], ["*<*"]),
        ('root ::= e+\ne ::= [^<]+ | "*" e+ "<"', ["*a<"], ["a<"]),
        ('root ::= e "!"\ne ::= [^<] | "*" e+ "*"', ["*a*!"], ["aa!"]),
        ('root ::= e+\ne ::= [^<]{2} | "*" e+ "*" | "<"', ["*<*"], ["*<"]),
        ('root ::= [^<]+ | "*" root "*" | "<"', ["*<*"], ["*<"]),
        ('root ::= e+\ne ::= [^<] | ("*" e+ "*")?', [""], ["<"]),
    ],
)
def test_only_a_recursion_that_adds_no_text_is_dropped(grammar, good, bad):
    assert taken(grammar, good + bad) == good


def test_a_cut_class_keeps_runs_of_the_characters_that_nothing_else_takes():
    lark = json.loads(source_of(XML + '\nws ::= " "*'))["grammars"][0]["lark_grammar"]
    assert r"/[\x{0}-\x{1f}\x{21}-\x{3b}\x{3d}-\x{3d}\x{3f}-\x{d7ff}\x{e000}-\x{10ffff}]/+" in lark


def test_cut_words_share_their_prefixes():
    words = ["".join(letters) for letters in product("abcde", repeat=4)][1:450]
    choices = " | ".join(map(json.dumps, words))
    grammar = f'root ::= "(" root ")" | word | [a-e]{{1,3}} root "!"\nword ::= {choices}'
    assert taken(grammar, [*words, "aaaa", "abc", "abcde"]) == words
    assert strict_matcher(grammar).consume_tokens(list(b"(ababcd!)"))


@pytest.mark.parametrize("limit", ["_MAX_STATES_OF_RULE", "_MAX_STEPS", "_MAX_DEPTH"])
def test_rules_too_large_to_write_out_are_still_exact(monkeypatch, limit):
    monkeypatch.setattr(linear, limit, 3)
    assert_agrees_with_the_recogniser(range(6), 3)


def draw_part(rng, depth, names):
    """Its few letters make terminals overlap far more often than the fuzzer's do."""
    if not depth or rng.random() < 0.2:
        return rng.choice(
            [
                Part("rule", rng.choice(names)),
                Part("text", rng.choice(["", "ab", "aab", *LETTERS])),
                Part("class", rng.choice(["[ab]", "[^a]", "[bé]"])),
            ]
        )
    if rng.random() < 0.35:
        counts = rng.choice([(0, 1), (0, None), (1, None), (2, 2), (0, 2), (2, None)])
        return Part("repeat", parts=(draw_part(rng, depth - 1, names),), counts=counts)
    parts = tuple(draw_part(rng, depth - 1, names) for _ in range(rng.randint(2, 3)))
    return Part("sequence" if rng.random() < 0.7 else "choice", parts=parts)


def draw_wide_part(rng, depth, names):
    """Has many loops over wide classes, which get split, absorb others, and are written out."""
    if not depth or rng.random() < 0.2:
        if rng.random() < 0.6:
            return rng.choice([Part("rule", rng.choice(names)), Part("text", rng.choice("ab"))])
        wide = Part("class", rng.choice(["[^a]", "[^a]", "[^b]", "[^é]"]))
        return Part("repeat", parts=(wide,), counts=(rng.randint(0, 1), None))
    if rng.random() < 0.3:
        counts = rng.choice([(0, 1), (0, None), (1, None), (1, None), (1, 3)])
        return Part("repeat", parts=(draw_wide_part(rng, depth - 1, names),), counts=counts)
    parts = tuple(draw_wide_part(rng, depth - 1, names) for _ in range(rng.randint(2, 3)))
    return Part("sequence" if rng.random() < 0.6 else "choice", parts=parts)


def assert_agrees_with_the_recogniser(seeds, max_length, draw=draw_part):
    texts = ["".join(text) for n in range(max_length + 1) for text in product(LETTERS, repeat=n)]
    num_taken = 0
    for seed in seeds:
        rng = random.Random(seed)
        names = ["root", "one", "two"][: rng.randint(1, 3)]
        rules = {
            name: Part("choice", parts=(draw(rng, 3, names), Part("text", rng.choice(LETTERS))))
            for name in names
        }
        grammar = spell_rules(rules, "gbnf")
        expected = [text for text in texts if derives(rules, text)]
        assert taken(grammar, texts) == expected, grammar
        num_taken += len(expected)
    assert 0.05 < num_taken / len(seeds) / len(texts) < 0.95


def test_random_grammars_take_what_an_independent_recogniser_does():
    assert_agrees_with_the_recogniser(range(60), 3)


def test_random_grammars_with_wide_loops_do_too():
    assert_agrees_with_the_recogniser(range(15), 3, draw_wide_part)


def test_a_grammar_too_large_to_analyse_is_still_exact(monkeypatch):
    monkeypatch.setattr(cuts, "MAX_STEPS", 0)
    assert_agrees_with_the_recogniser(range(20), 3)


def test_a_grammar_too_large_to_cut_everywhere_is_still_served(monkeypatch):
    monkeypatch.setattr(cuts, "MAX_STEPS", 0)
    text = "ab" * 35_000  # llguidance has room for 65,535 symbols
    assert taken(f'root ::= "(" root ")" | "c" | "{text}"', ["(c)", "(c", "ab"]) == ["(c)"]


@pytest.mark.slow
def test_many_more_random_grammars_and_longer_texts():
    assert_agrees_with_the_recogniser(range(60, 460), 4)


@pytest.mark.slow
def test_many_more_random_grammars_with_wide_loops():
    assert_agrees_with_the_recogniser(range(15, 135), 4, draw_wide_part)
