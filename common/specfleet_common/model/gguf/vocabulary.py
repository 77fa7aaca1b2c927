"""A GGUF file's tokens as the original tokenizer had them, before the converter's changes."""

import re
from dataclasses import dataclass

from gguf import TokenType

from specfleet_common.errors import quote
from specfleet_common.model.gguf.file import GgufFile

SPACE_MARK = "▁"
# What converters call the ids that the model has and its tokenizer has not.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
# A file has room for few of its model's end tokens, so these end an answer by their names.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<EOT>"),
)
# These architectures have others. In gpt-oss, <|end|> ends only one message of an answer.
_OWN_END_TOKENS = {
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    **dict.fromkeys(("glm4", "glm4moe"), ("<|endoftext|>", "<|user|>", "<|observation|>")),
    "gpt-oss": ("<|endoftext|>", "<|return|>", "<|call|>"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Gemma 3's tokenizer has one token more than its small models, whose files drop it.
_GEMMA3_LAST = ("<image_soft_token>", 262_144)
# Special tokens that the converter makes ordinary, so that llama.cpp shows them.
_GEMMA4_SHOWN = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)


@dataclass(frozen=True)
class Vocabulary:
    """The tokens of a file, by their text."""

    ids: dict[str, int]
    added: dict[str, bool]  # those that are found in a text before it is split; if each is special
    roles: dict[str, str]  # those that the file names as bos, eos, eot, eom, unknown or padding
    end_tokens: list[int]


def read_vocabulary(file: GgufFile, is_sentencepiece: bool) -> Vocabulary:
    pieces: list[str] = file.items("tokenizer.ggml.tokens", str)
    kinds = file.items("tokenizer.ggml.token_type", int, length=len(pieces))
    ids: dict[str, int] = {}
    added: dict[str, bool] = {}
    for token, piece in enumerate(pieces):
        kind = kinds[token] if kinds else TokenType.NORMAL
        if not piece or (kind != TokenType.NORMAL and _PADDING.fullmatch(piece)):
            continue
        if is_sentencepiece and kind == TokenType.USER_DEFINED and not piece.strip(" "):
            piece = SPACE_MARK * len(piece)
        if ids.setdefault(piece, token) != token:
            raise file.refusal(f"has the token {quote(piece)} twice")
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            added[piece] = kind != TokenType.USER_DEFINED
    if file.architecture == "gemma3" and len(pieces) == _GEMMA3_LAST[1]:
        ids.setdefault(*_GEMMA3_LAST)
        added[_GEMMA3_LAST[0]] = True
    if file.architecture == "gemma4":
        added |= {piece: True for piece in _GEMMA4_SHOWN if piece in added}

    by_id = {token: piece for piece, token in ids.items()}
    roles = {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        named = file.get(f"tokenizer.ggml.{role}_token_id", int)
        if named is None and is_sentencepiece:
            named = _SENTENCEPIECE_IDS.get(role)
        if named in by_id:
            roles[role] = by_id[named]
        elif named is not None and role == "eos":  # files have -1 for the others, to mean none
            raise file.refusal(f"ends its answers with the token {named}, which it does not have")
    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    ends += [piece for piece in _OWN_END_TOKENS.get(file.architecture, _END_TOKENS) if piece in ids]
    added |= dict.fromkeys(ends, True)
    return Vocabulary(ids, added, roles, sorted({ids[piece] for piece in ends}))
