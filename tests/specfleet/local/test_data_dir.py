"""The folder in which a local fleet keeps its requests."""

import pytest

from specfleet.local.data_dir import data_folder
from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings


def test_no_two_running_fleets_or_two_models_share_a_folder(tmp_path):
    settings = load_settings({"data_dir": tmp_path})
    with data_folder(settings) as first, data_folder(settings) as second:
        assert first != second
    other = load_settings({"data_dir": tmp_path, "target.model_name": "another/model"})
    with data_folder(other) as third, data_folder(settings) as again:
        assert (again, third in (first, second)) == (first, False)
    assert first.stat().st_mode & 0o077 == 0


def test_a_data_dir_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = load_settings({"data_dir": tmp_path / "file"})
    with pytest.raises(FatalError, match=r"file/.*Not a directory"), data_folder(settings):
        pass
