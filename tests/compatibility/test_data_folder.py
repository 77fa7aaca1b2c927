"""The folder in which a release's `specfleet up` kept its requests."""

import re
import shutil
import subprocess

import pytest

from specfleet.local.data_dir import data_folder
from specfleet_common.settings import load_settings
from tests.compatibility.checks import assert_ends_as_released
from tests.compatibility.releases import (
    CHECKOUT,
    MODEL_NAME,
    NAMESPACE,
    SPECFLEET,
    environment_for,
)
from tests.support.fleet import PATIENCE_S, Client


def test_the_default_folder_of_each_model_is_where_the_release_had_it(
    release, tmp_path, monkeypatch
):
    shutil.unpack_archive(release.folder / "up/data.zip", root := tmp_path / "specfleet")
    (kept,) = root.iterdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for model, name in {MODEL_NAME: kept.name, **release.read("up/folder_names.json")}.items():
        settings = load_settings({"namespace": NAMESPACE, "target.model_name": model})
        with data_folder(settings) as folder:
            assert folder == root / name


@pytest.mark.slow
@pytest.mark.usefixtures("real_redis")
def test_up_keeps_the_results_and_goes_on_with_the_requests(release, tmp_path):
    shutil.unpack_archive(release.folder / "up/data.zip", data := tmp_path / "data")
    answers = release.read("up/answers.json")
    states = {answer["state"] for answer in answers.values()}
    assert states == {"finished", "half-finished", "queued"}
    command = [*SPECFLEET, "up", "--drafts", "0", "--redis-port", "0", "--data-dir", data]
    variables = environment_for(CHECKOUT, tmp_path)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as up:
        try:
            urls = (found[0] for line in up.stdout if (found := re.search(r"redis://\S+", line)))
            client = Client(next(urls), NAMESPACE)
            with client.redis:
                for answer in answers.values():
                    assert_ends_as_released(client, answer, answer["events"])
            up.terminate()
            assert up.wait(PATIENCE_S) == 0
        finally:
            up.kill()
