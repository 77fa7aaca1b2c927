"""The heads that come with a model are trained too, and their guesses counted."""

import shutil

import pytest

from tests.support import models
from tests.support.heads.accepting import LENGTH, PROMPTS, accepts_as_its_reference
from tests.support.heads.assistant import Assistant
from tests.support.heads.mtp import Mtp
from tests.support.heads.training import answered, train

pytestmark = pytest.mark.slow


def endless(family, folder):
    model = models.random_model(family, tie_word_embeddings=False)
    model.lm_head.weight.data[models.EOS] = 0
    return models.save(model, folder)


def test_an_mtp_layer_is_found_unasked_and_accepted(any_redis, tmp_path):
    target = endless("qwen3_5_text", tmp_path / "plain")
    texts = answered(target, PROMPTS, LENGTH)
    reference = train(Mtp(target), texts, 20)
    name = reference.add_to(shutil.copytree(target, tmp_path / "whole"))
    accepts_as_its_reference(any_redis, name, "auto", reference, texts)


def test_an_assistant_is_accepted_past_its_window(any_redis, tmp_path):
    target = endless("gemma4_text", tmp_path / "target")
    texts = answered(target, PROMPTS, LENGTH)
    reference = train(Assistant(target), texts, 14)
    accepts_as_its_reference(any_redis, target, reference.save(tmp_path / "head"), reference, texts)
