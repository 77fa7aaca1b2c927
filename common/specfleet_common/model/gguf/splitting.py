"""How each byte-level tokenizer splits a text into words. A file has only its name, `pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """One kind of byte-level tokenizer: what it does besides merging."""

    patterns: tuple[str, ...]  # each splits the pieces that those before it left
    takes_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # unless the file says
    is_nfc: bool = False  # unless the file says


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"


def _gpt4(number: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling a.x-4.0": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting(
        (_gpt4(_DIGITS),), takes_whole_words=True, adds_bos=True
    ),
    "glm4": Splitting((_gpt4(_DIGITS),), takes_whole_words=True),
    "dbrx smaug-bpe": Splitting((_gpt4(_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((_gpt4(_DIGIT),), is_nfc=True),
    "qwen35": Splitting((_gpt4(_DIGIT, r"\p{L}\p{M}"),), is_nfc=True),
    "stablelm2 megrez kormo": Splitting((_gpt4(_DIGIT),)),
    "minicpm5": Splitting((_DIGITS, _gpt4(r"\p{N}+")), takes_whole_words=True),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_by_case(_DIGITS, f"(?i:{_ENDINGS})?"),)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
