"""A private fleet that has started before, with real processes."""

import json
import os
import re
import subprocess
import sys

import pytest

from specfleet.local.drafter_choice import NOTHING_TO_RUN, recall_roles
from specfleet_common.settings import load_settings
from tests.support import models


@pytest.mark.slow
def test_its_workers_start_together_without_transformers_and_answer_alike(tiny, fair, tmp_path):
    if not models.has_native_kernels():
        pytest.skip("needs cc with OpenMP")
    flags = {"target.model_name": tiny, "draft.model_name": fair, "cache_dir": tmp_path}
    flags |= {"cache_gb": 1, "target.device": "cpu", "draft.device": "cpu"}
    flags |= {"target.kernel": "native", "draft.kernel": "native"}
    settings = load_settings(flags)
    command = [sys.executable, "-m", "specfleet", "generate", "--json", "--raw", "red green"]
    command += ["--temperature", "0", "--max-tokens", "8", "--ignore-eos"]

    def generate(**variables):
        environment = os.environ | settings.to_environment() | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert recall_roles(settings, wants_drafter=True) is None
    first = generate()
    assert recall_roles(settings, wants_drafter=True) == ["target", "draft"]
    assert recall_roles(settings, wants_drafter=False) == ["target"]
    assert recall_roles(load_settings(flags | {"draft.threads": 7}), wants_drafter=True) is None

    second = generate(PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(second.stdout)["token_ids"] == json.loads(first.stdout)["token_ids"]
    assert f"drafting with {fair}" in second.stderr
    imported = re.findall(r"\| +(\S+)$", second.stderr, re.MULTILINE)
    assert imported.count("specfleet_workers.service") == 2
    assert imported.count("transformers") == 1  # the orchestrator, for its chat template
    assert "specfleet_workers.engine.building" not in imported


@pytest.mark.slow
def test_the_choice_of_a_drafter_keeps_to_the_log_level_when_it_cannot_store(tiny, tmp_path):
    (file := tmp_path / "file").touch()
    settings = load_settings({"target.model_name": tiny, "cache_dir": file, "cache_gb": 1})
    command = [sys.executable, "-m", "specfleet.local.drafter_choice"]
    environment = os.environ | settings.to_environment()
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == NOTHING_TO_RUN
    assert "not keeping" not in ended.stdout + ended.stderr
