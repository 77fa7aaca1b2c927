import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.gguf.listing import choose
from specfleet_common.model.gguf.names import absolute_name
from specfleet_common.settings import TargetSettings
from tests.support import gguf_files, hub, models

FILES = [
    *("README.md", "mmproj-F16.gguf", "m-mmproj-Q8_0.gguf", "imatrix_unsloth.gguf"),
    *("mtp-m-Q4_K_M.gguf", "eagle3-m-Q4_K_M.gguf", "dflash-m-BF16.gguf"),
    *("m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-BF16.gguf", "m-fp16.GGUF", "m-IQ4_XS.gguf"),
    *("m-UD-Q4_K_XL.gguf", "m-Q4_0_4_4.gguf", "F32-tuned-q4_0.gguf", "plain.gguf"),
    *("m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"),
    *("Q6_K/m-00002-of-00002.gguf", "Q6_K/m-00001-of-00002.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"),
]


def card_of(name, **settings):
    return load_card(TargetSettings(model_name=str(name), **settings))


def kind_of(name, **settings):
    return card_of(name, **settings).gguf.tensors["lm_head.weight"].stored.kind.name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "Q8_0").mkdir()
    model = models.random_model()
    gguf_files.save(model, folder / "tiny-Q4_0.GGUF", "Q4_0")
    gguf_files.save(model, folder / "Q8_0/tiny-Q8_0.gguf", "Q8_0", shard_tensors=8)
    return folder


@pytest.fixture
def cache(folder, tmp_path, monkeypatch):
    """Points the hub's client at a hub of our own, and at an empty cache."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    moved = {"old-Q5_0.gguf": files["tiny-Q4_0.GGUF"]}
    with hub.serve({"owner/tiny-GGUF": {"main": files, "v1": moved}}, tmp_path, monkeypatch):
        yield tmp_path


@pytest.mark.parametrize(
    ("wanted", "file"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q4_K", "m.Q4_K.gguf"),
        ("F16", "m-fp16.GGUF"),
        ("bf16", "m-BF16.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "F32-tuned-q4_0.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("Q6_K", "Q6_K/m-00001-of-00002.gguf"),
        ("b-Q2_K.gguf", "b-Q2_K.gguf"),
        ("mtp-m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"),
    ],
)
def test_a_type_names_one_file(wanted, file):
    assert choose(FILES, wanted) == file


@pytest.mark.parametrize("wanted", ["Q8_0", "Q4_XS", "Q4", "F32", ""])
def test_a_missing_type_gets_those_that_there_are(wanted):
    there = "BF16, FP16, IQ4_XS, Q2_K, Q4_0, Q4_0_4_4, Q4_K, Q4_K_M, Q5_0, Q6_K, UD-Q4_K_XL, plain"
    with pytest.raises(ValueError, match=f"choose from {there}.gguf$"):
        choose(FILES, wanted)


def test_a_type_of_several_files_gets_their_names():
    with pytest.raises(ValueError, match=r"a-Q2_K\.gguf, b-Q2_K\.gguf$"):
        choose(FILES, "Q2_K")


def test_a_file_is_named_by_any_path_or_shard_or_by_its_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    blob = shutil.copy(folder / "tiny-Q4_0.GGUF", tmp_path / "sha256-0123")
    for name in ("~/tiny-Q4_0.GGUF", "tiny-Q4_0.GGUF", blob, f"{folder}:q4_0"):
        assert kind_of(name) == "Q4_0"
    shards = sorted(folder.glob("Q8_0/*"))
    assert len(shards) == 3
    assert all(card_of(shard).gguf == card_of("~:Q8_0").gguf for shard in shards)
    assert absolute_name("tiny-Q4_0.GGUF") == folder / "tiny-Q4_0.GGUF"
    assert absolute_name("Q8_0:Q8_0") == folder / "Q8_0:Q8_0"
    assert absolute_name("owner/name:Q8_0") == Path("owner/name:Q8_0")


def test_a_wrong_path_gets_one_line(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, problem in [
        ("owner/name/m.gguf", "there is no such file; on the hub, name REPO:TYPE"),
        ("~nobody-here/m.gguf", "there is no such file"),
        ("./absent:Q4_0", "there is no such file"),
        (tmp_path / "pipe.gguf", "it is not a regular file"),
        (f"{folder}:Q5_0", "choose from Q4_0, Q8_0"),
        (folder, f"name one as {folder}:TYPE, from Q4_0, Q8_0"),
    ]:
        with pytest.raises(FatalError, match=f"^cannot load the model {name}: .*{problem}$"):
            card_of(name)


def test_the_hub_gives_only_the_named_type_which_then_loads_offline(cache, monkeypatch):
    assert kind_of("owner/tiny-GGUF:q8_0") == "Q8_0"
    assert [path.parent.name for path in cache.glob("*/snapshots/**/*.*")] == ["Q8_0"] * 3
    assert kind_of("owner/tiny-GGUF:Q5_0", revision="v1") == "Q4_0"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert kind_of("owner/tiny-GGUF:Q8_0") == "Q8_0"
    assert kind_of("owner/tiny-GGUF:Q5_0", revision="v1") == "Q4_0"
    with pytest.raises(FatalError, match="it is not in the cache, and the hub does not answer"):
        card_of("owner/tiny-GGUF:Q4_0")


@pytest.mark.parametrize(
    ("name", "revision", "problem"),
    [
        ("owner/tiny-GGUF", None, "name one as owner/tiny-GGUF:TYPE, from Q4_0, Q8_0"),
        ("owner/tiny-GGUF:Q4_K_M", None, "no file of the type 'Q4_K_M'; choose from Q4_0, Q8_0"),
        ("owner/tiny-GGUF:Q4_0", "v2", "it has no revision 'v2'"),
        ("owner/other:Q4_0", None, "no such repository. Check the name; .* HF_TOKEN."),
    ],
)
def test_a_wrong_name_on_the_hub_gets_one_line(cache, name, revision, problem):
    with pytest.raises(FatalError, match=f"^cannot load the model {name}: .*{problem}$"):
        card_of(name, revision=revision)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_file_of_a_checkpoint_is_not_taken_for_a_damaged_gguf_file(tiny, file):
    with pytest.raises(FatalError, match="a file of a checkpoint; name the folder"):
        card_of(Path(tiny, file))
