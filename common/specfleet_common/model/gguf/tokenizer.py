"""Builds transformers' tokenizer from a GGUF file's: byte-level BPE, or SentencePiece."""

from typing import Any

import structlog
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from specfleet_common.errors import quote
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.splitting import SPLITTINGS, Splitting
from specfleet_common.model.gguf.vocabulary import SPACE_MARK, Vocabulary, read_vocabulary

Merges = list[tuple[str, str]]

# Phi-3's other added tokens swallow the white space after them, which no file records.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
# These architectures' tokenizers come from tiktoken, which the names of their splittings hide.
_TAKE_WHOLE_WORDS = ("gpt-oss", "smollm3")

log = structlog.get_logger()


def read_tokenizer(file: GgufFile) -> tuple[Any, list[int]]:
    """Gives the tokenizer, and the tokens that end an answer."""
    from transformers import PreTrainedTokenizerFast

    model = file.need("tokenizer.ggml.model", str)
    if model not in ("gemma4", "gpt2", "llama"):
        raise file.refusal(
            f"has the tokenizer {quote(model)}; gemma4, gpt2 and llama are supported"
        )
    vocabulary = read_vocabulary(file, is_sentencepiece=model == "llama")
    bos_key = "tokenizer.ggml.add_bos_token"
    if model == "llama":
        backend = _sentencepiece(file, vocabulary, _merges_by_score(file, vocabulary))
        adds_bos = file.flag(bos_key, True)
    elif model == "gemma4":
        backend = _sentencepiece(file, vocabulary, _listed_merges(file, vocabulary))
        adds_bos = True  # which the model needs, though its first files say otherwise
    else:
        splitting = _splitting(file)
        backend = _byte_level(file, vocabulary, splitting)
        adds_bos = file.flag(bos_key, splitting.adds_bos)
    roles = vocabulary.roles
    # To name a token here makes it special, which a common one that pads must not become.
    special = {role: piece for role, piece in roles.items() if vocabulary.added.get(piece)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=roles.get("bos"),
        eos_token=roles.get("eos"),
        unk_token=special.get("unknown"),
        pad_token=special.get("padding"),
        add_bos_token="bos" in roles and adds_bos,
        add_eos_token="eos" in roles and file.flag("tokenizer.ggml.add_eos_token", False),
        chat_template=_chat_templates(file),
    )
    return tokenizer, vocabulary.end_tokens


def _splitting(file: GgufFile) -> Splitting:
    name = file.get("tokenizer.ggml.pre", str)
    if not name:
        log.warning(f"{file.name} names no pre-tokenizer, so answers may be worse; convert it anew")
    elif name not in SPLITTINGS:
        raise file.refusal(f"has the pre-tokenizer {quote(name)}, which is not supported")
    return SPLITTINGS[name or "default"]


def _listed_merges(file: GgufFile, vocabulary: Vocabulary) -> Merges:
    ids = vocabulary.ids
    merges = []
    for merge in file.items("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise file.refusal(f"has the merge {quote(merge)} of tokens that it does not have")
        merges.append((left, right))
    if "tokenizer.ggml.merges" not in file.metadata:
        raise file.refusal("lacks the key tokenizer.ggml.merges")
    return merges


def _byte_level(file: GgufFile, vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
    merges = _listed_merges(file, vocabulary)
    takes_whole_words = splitting.takes_whole_words or file.architecture in _TAKE_WHOLE_WORDS
    backend = Tokenizer(BPE(vocabulary.ids, merges, ignore_merges=takes_whole_words))
    if file.flag("tokenizer.ggml.normalizer.nfc", splitting.is_nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    added = vocabulary.added.items()
    backend.add_tokens([AddedToken(piece, special=s, normalized=False) for piece, s in added])
    return backend


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary, merges: Merges) -> Tokenizer:
    unknown = vocabulary.roles.get("unknown")
    model = BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    marking: list[Any] = [normalizers.Replace(" ", SPACE_MARK)]
    decoding = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    has_prefix = file.flag("tokenizer.ggml.add_space_prefix", True)
    if has_prefix:
        decoding.append(decoders.Strip(" ", left=1))
        if file.get("tokenizer.ggml.metaspace.prepend_scheme", str) == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, "first", split=False)
        else:  # also after every added token
            marking.insert(0, normalizers.Prepend(SPACE_MARK))
    backend.normalizer = normalizers.Sequence(marking)
    backend.decoder = decoders.Sequence(decoding)
    backend.add_tokens(
        [
            AddedToken(
                piece,
                special=is_special,
                normalized=not has_prefix and not piece.strip(SPACE_MARK),  # so it finds spaces
                rstrip=file.architecture == "phi3" and piece not in _PHI3_KEEPS_SPACE,
            )
            for piece, is_special in vocabulary.added.items()
        ]
    )
    return backend


def _merges_by_score(file: GgufFile, vocabulary: Vocabulary) -> Merges:
    """Lists every way to make a token of two. SentencePiece makes the best-scored one first."""
    num_tokens = len(file.items("tokenizer.ggml.tokens", str))
    scores = file.items("tokenizer.ggml.scores", float, int, length=num_tokens) or [0] * num_tokens
    ids = {piece: id_ for piece, id_ in vocabulary.ids.items() if not vocabulary.added.get(piece)}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    """Gives the template, or all by name if there are others, such as `tool_use`."""
    default = file.get("tokenizer.chat_template", str)
    names = file.items("tokenizer.chat_templates", str)
    named = {name: file.need(f"tokenizer.chat_template.{name}", str) for name in names}
    return named | {"default": default} if named and default else named or default
