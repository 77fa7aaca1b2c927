"""Models that say the same as others, in other tokens."""

import json
import random
from collections import Counter
from copy import deepcopy
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordPiece
from transformers import PreTrainedTokenizerFast

from tests.support import models

# A language of independent words. No letter is in two places, so a token tells where it stands.
WORDS = {" ab": 4, " cd": 2, " cde": 3, " fg": 3, " fh": 1, " ijkl": 3, " ijm": 1, " 歪": 2}
# Each has whole words that the other splits.
FIRST_MERGES = [" ab", " cde", " fg", " fh", " i"]
SECOND_MERGES = [" a", " c", " f", " ijkl", " ijm", " 歪"]


def save_permuted(model, folder):
    """Saves a model with the usual tokenizer's ids shuffled, and its weights to match."""
    new_ids = random.Random(0).sample(range(300), 300)
    spec = json.loads(models.byte_level_tokenizer().backend_tokenizer.to_str())
    assert len(spec["model"]["vocab"]) == len(new_ids)
    spec["model"]["vocab"] = {piece: new_ids[n] for piece, n in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    model = deepcopy(model)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data = layer.weight.data[torch.tensor(new_ids).argsort()]
    model.config.eos_token_id = model.generation_config.eos_token_id = new_ids[models.EOS]
    return models.save(model, folder, _wrapped(Tokenizer.from_str(json.dumps(spec))))


def merging_tokenizer(words, *, is_byte_level=True, specials=models.SPECIALS, **options):
    """Gives a tokenizer with a token for each byte, and for each start of these words."""
    if is_byte_level:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = sorted(splitter.alphabet())
        words = [splitter.pre_tokenize_str(word)[0][0] for word in words]
    else:
        words = [word.replace(" ", "▁") for word in words]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]
    merges = dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word)))
    vocab = {piece: n for n, piece in enumerate([*specials, *pieces, *map("".join, merges)])}
    backend = Tokenizer(BPE(vocab, list(merges), byte_fallback=not is_byte_level))
    if is_byte_level:
        backend.pre_tokenizer = splitter
        backend.decoder = decoders.ByteLevel()
    else:  # as Llama 2's, which puts a space before every text
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.decoder = models.word_marker_tokenizer().backend_tokenizer.decoder
    backend.add_special_tokens(specials)
    return _wrapped(backend, eos_token=specials[-1], **options)


def lossy_tokenizer():
    """As BERT's: it gives back neither capitals nor spaces."""
    pieces = [*models.SPECIALS, "[UNK]", *models.CORPUS[0].split()]
    backend = Tokenizer(WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return _wrapped(backend)


def save_speaker(folder, merges, *, is_byte_level=True):
    """Saves a model that speaks `WORDS` with exactly their chances, under its own merges."""
    tokenizer = merging_tokenizer(merges, is_byte_level=is_byte_level)
    spelled = {word: tokenizer.encode(word if is_byte_level else word[1:]) for word in WORDS}
    counts = Counter()
    for word, weight in WORDS.items():
        for pair in pairwise(spelled[word]):
            counts[pair] += weight
        for after, after_weight in WORDS.items():
            counts[spelled[word][-1], spelled[after][0]] += (
                weight * after_weight / sum(WORDS.values())
            )
    size = 304
    model = models.random_model(
        hidden_size=size, head_dim=16, num_hidden_layers=1, max_position_embeddings=1024
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(300, size))
        model.model.norm.weight.fill_(size**-0.5)
        model.lm_head.weight.fill_(-30)
        for (before, token), count in counts.items():
            model.lm_head.weight[token, before] = torch.tensor(count).log()
    return models.save(model, folder, tokenizer)


def _wrapped(backend, **options):
    defaults = {"eos_token": models.SPECIALS[models.EOS], "chat_template": models.TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | options)
