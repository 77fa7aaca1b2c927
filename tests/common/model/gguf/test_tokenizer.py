import pytest
from gguf import TokenType
from tokenizers import AddedToken
from transformers import GemmaTokenizer

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.model.card import load_card
from specfleet_common.model.detokenizer import Detokenizer
from specfleet_common.settings import TargetSettings
from tests.support import gguf_files, models

TEXTS = ["", "the quick brown fox", "  red\n\n green's 12345 é 🦙  ", "a<|im_end|> b<think>c"]
# In SentencePiece's layout: a piece, its score and its type.
PIECES = [
    *((piece, 0, TokenType.CONTROL) for piece in ("<unk>", "<s>", "</s>", "<|end|>")),
    *((f"<0x{byte:02X}>", 0, TokenType.BYTE) for byte in range(256)),
    *((piece, -9, TokenType.NORMAL) for piece in "▁abc"),
    *(("ab", -2, TokenType.NORMAL), ("bc", -1, TokenType.NORMAL), ("▁a", -3, TokenType.NORMAL)),
    ("   ", -1000, TokenType.USER_DEFINED),  # the converter's name for ▁▁▁
    *((f"[PAD{token}]", -1000, TokenType.UNUSED) for token in range(268, 300)),
]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.merges": None,
    "tokenizer.ggml.tokens": [piece for piece, _, _ in PIECES],
    "tokenizer.ggml.scores": [float(score) for _, score, _ in PIECES],
    "tokenizer.ggml.token_type": [int(kind) for _, _, kind in PIECES],
}
NO_PREFIX = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}


def card_of(folder, metadata=(), tokenizer=None, family="llama", **overrides):
    model = models.random_model(family, num_hidden_layers=1, **overrides)
    name = gguf_files.save(model, folder / "m.gguf", tokenizer=tokenizer, metadata=metadata)
    return load_card(TargetSettings(model_name=name))


def test_a_byte_level_tokenizer_is_its_original_without_the_padding(tmp_path):
    original = models.byte_level_tokenizer()
    original.add_tokens([AddedToken("<think>", special=False)])
    card = card_of(tmp_path, tokenizer=original, vocab_size=320)
    folder = models.save(models.random_model(vocab_size=320), tmp_path / "original", original)
    expected = load_card(TargetSettings(model_name=folder))
    assert card.identity.token_map == expected.identity.token_map
    assert card.vocab_size == expected.vocab_size < 320
    assert card.tokenizer.chat_template == original.chat_template
    for text in TEXTS:
        tokens = card.tokenizer.encode(text)
        assert tokens == original.encode(text)
        shown = b"".join(map(Detokenizer(card.tokenizer), tokens))
        assert shown.decode() == text.replace("<|im_end|>", "")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| aBc|(|x|)| 12345|.|\n|\n|z"),
        ("smollm", "I|'|M| aBc|(|x|)| |1|2|3|4|5|.|\n|\n|z"),
        ("qwen2", "I|'M| aBc|(x|)| |1|2|3|4|5|.\n\n|z"),
        ("llama-bpe", "I|'M| aBc|(x|)| |123|45|.\n\n|z"),
        ("tekken", "I|'M| a|Bc|(x|)| |1|2|3|4|5|.\n\n|z"),
        ("gpt-4o", "I'M| a|Bc|(x|)| |123|45|.\n\n|z"),
    ],
)
def test_the_pre_tokenizers_name_decides_the_words(tmp_path, pre, words):
    backend = card_of(tmp_path, {"tokenizer.ggml.pre": pre}).tokenizer.backend_tokenizer
    text = words.replace("|", "")
    found = [text[start:stop] for _, (start, stop) in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(found) == words


@pytest.mark.parametrize(
    ("metadata", "family", "text", "pieces"),
    [
        ({}, "llama", "abc ab", "<s> ▁a bc ▁ ab"),
        ({}, "llama", " aé", "<s> ▁ ▁a <0xC3> <0xA9>"),
        ({}, "llama", "b<|end|> a", "<s> ▁ b <|end|> ▁ ▁a"),
        ({}, "phi3", "b<|end|>\na", "<s> ▁ b <|end|> ▁a"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "llama", "a</s>a", "<s> ▁a </s> a"),
        (NO_PREFIX, "llama", "ab    a<s>", "ab ▁▁▁ ▁a <s>"),
    ],
)
def test_sentencepiece_merges_by_score(tmp_path, metadata, family, text, pieces):
    tokenizer = card_of(tmp_path, SENTENCEPIECE | metadata, family=family).tokenizer
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == pieces.split()


@pytest.mark.parametrize("metadata", [{}, SENTENCEPIECE, SENTENCEPIECE | NO_PREFIX])
def test_grammars_and_the_detokenizer_agree_on_every_token(tmp_path, metadata):
    card = card_of(tmp_path, metadata)
    detokenize = Detokenizer(card.tokenizer)
    grammars = GrammarCompiler(card.tokenizer, card.vocab_size, card.eos_tokens).tokenizer
    ordinary = [token for token in range(card.vocab_size) if not grammars.is_special_token(token)]
    assert len(ordinary) > 256
    assert [grammars.decode_bytes([token]) for token in ordinary] == list(map(detokenize, ordinary))
    for text in TEXTS:
        assert b"".join(map(detokenize, grammars.tokenize_str(text))) == text.encode()


def test_the_file_gives_special_tokens_templates_and_sampling_defaults(tmp_path):
    pad = models.byte_level_tokenizer().convert_tokens_to_ids("a")
    card = card_of(
        tmp_path,
        {
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.ggml.eot_token_id": 280,
            "tokenizer.ggml.padding_token_id": pad,
            "tokenizer.chat_template": "{{ bos_token }}plain",
            "tokenizer.chat_templates": ["tool_use"],
            "tokenizer.chat_template.tool_use": "tools{{ eos_token }}",
            "general.sampling.temp": 0.6,
            "general.sampling.top_k": 20,
            "tokenizer.ggml.suppress_tokens": [7, 9],
        },
    )
    assert card.eos_tokens == (0, 2, 280)  # <|endoftext|> by its name
    assert card.tokenizer.encode("a") == [1, pad]
    assert Detokenizer(card.tokenizer)(pad) == b"a"
    assert (card.generation["temperature"], card.generation["top_k"]) == (0.6, 20)
    assert card.generation["suppress_tokens"] == [7, 9]
    chat = [{"role": "user", "content": "?"}]
    render = card.tokenizer.apply_chat_template
    assert render(chat, tokenize=False) == "<|im_start|>plain"
    assert render(chat, tools=[{"name": "f"}], tokenize=False) == "tools<|im_end|>"


def test_gpt_oss_goes_on_after_the_end_of_a_message(tmp_path):
    tokenizer = models.byte_level_tokenizer()
    tokenizer.add_tokens(["<|end|>", "<|return|>", "<|call|>"], special_tokens=True)
    metadata = {"tokenizer.ggml.eos_token_id": tokenizer.convert_tokens_to_ids("<|return|>")}
    sizes = {"vocab_size": 304, "layer_types": None}
    card = card_of(tmp_path, metadata, tokenizer, "gpt_oss", **sizes)
    ends = tokenizer.convert_ids_to_tokens(list(card.eos_tokens))
    assert ends == ["<|endoftext|>", "<|return|>", "<|call|>"]


def test_gemma4s_tokenizer_is_that_of_transformers(tmp_path):
    control = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>"]
    shown = ["<|tool_call>", "<|tool_response>", '<|"|>']  # which the converter makes ordinary
    merges = [("\n", "\n"), ("b", "c"), ("a", "b"), ("▁", "a"), ("▁", "▁")]
    plain = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc\n", *map("".join, merges)]
    pieces = [*control, *shown, *plain]
    kinds = [3] * len(control) + [4] * len(shown) + [1] * len(plain)
    metadata = {
        "model": "gemma4",
        "tokens": pieces,
        "token_type": kinds,
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "add_space_prefix": False,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(pieces))
    model = models.random_model("gemma4_text", **sizes)
    name = gguf_files.save(model, tmp_path / "m.gguf", metadata=metadata)
    card = load_card(TargetSettings(model_name=name))
    original = GemmaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges)
    original.add_tokens([*control, *shown], special_tokens=True)
    for text in [*TEXTS, 'abc  ab\n\n\n<|tool_call> a<|"|>c<turn|>']:
        tokens = card.tokenizer.encode(text)
        assert tokens == [2, *original.encode(text, add_special_tokens=False)]
        spelt = b"".join(map(Detokenizer(card.tokenizer), tokens)).decode()
        assert spelt == original.decode(tokens, skip_special_tokens=True)
    assert [pieces[token] for token in card.eos_tokens] == ["<eos>", "<turn|>", "<|tool_response>"]


@pytest.mark.parametrize(("family", "length"), [("smollm3", 1), ("llama", 3)])
def test_smollm3_takes_a_word_whole_that_no_merge_makes(tmp_path, family, length):
    metadata = gguf_files.tokenizer_metadata(models.byte_level_tokenizer(), 300)
    metadata["tokenizer.ggml.tokens"][-1] = "XYZ"
    metadata["tokenizer.ggml.merges"].pop()
    metadata["tokenizer.ggml.pre"] = "smaug-bpe"
    model = models.random_model(family)
    name = gguf_files.save(model, tmp_path / "m.gguf", metadata=metadata)
    assert len(load_card(TargetSettings(model_name=name)).tokenizer.encode("XYZ")) == length
