"""Grammar states and planners over a tokenizer, with no model."""

from hypothesis import strategies as st

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.model.detokenizer import Detokenizer
from specfleet_orchestrator.rounds.planner import JumpPlanner

NAMES = st.sampled_from(["name", "population", "orderId", "orderName", "é", "red green", "z"])
SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "integer", "minimum": 0, "maximum": 300},
            {"type": "string", "maxLength": 3},
            {"enum": ["é", "è", "the quick brown fox", "the lazy dog", None]},
            {"const": "a 歪 🌶 b"},
        ]
    ),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items, "maxItems": 2}, inner)
        | st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=2, max_size=2))
        | st.builds(
            lambda named, n: {"type": "object", "properties": named, "required": [*named][:n]},
            st.dictionaries(NAMES, inner, min_size=1, max_size=3),
            st.integers(0, 3),
        )
    ),
    max_leaves=5,
)

# After a digit comes a full stop, or a name whose spaces are forced without end.
HANGS_LATER = 'start: /[0-9]+/ ("." | NAME " = ")\nNAME: /x +/'


def lark(grammar):
    return translate(Constraint("grammar", "grammar", grammar))


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def allowed(state):
    return [token for token, bit in enumerate(reversed(f"{state.mask:b}")) if bit == "1"]


class Grammars:
    """A tokenizer with its pool of grammars, a compiler in this process, and a detokenizer."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.detokenize = Detokenizer(tokenizer)
        self.eos = tokenizer.eos_token_id
        self.compiler = GrammarCompiler(tokenizer, len(tokenizer), [self.eos])
        self.pool = GrammarPool(tokenizer, len(tokenizer), [self.eos])

    def start(self, value, **options):
        """Returns the first state of `value`, which is a schema or a regex."""
        kind = "regex" if isinstance(value, str) else "json_schema"
        source = translate(Constraint(kind, kind, value))
        spec = GrammarSpec(source, len(self.tokenizer), (self.eos,), **options)
        return self.pool.start(spec)

    def planner(self, max_jump_tokens=64):
        return JumpPlanner(self.detokenize, max_jump_tokens)

    def encode(self, text):
        return self.compiler.tokenizer.tokenize_str(text)

    def text(self, tokens):
        return b"".join(map(self.detokenize, tokens)).decode()
