"""The cache folder, when it is damaged, full, shared or out of date."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from specfleet_common.model import store as module
from specfleet_common.model.stamps import stamp_files
from specfleet_common.model.store import Entry, Store
from specfleet_common.settings import load_settings

STAMPS = {"model.safetensors": "1 2 3"}
KEY = ["weights", "a"]
BLOCKS = [b"abc", b"", bytes(range(256)) * 9000]  # the last is over a huge page

PAUSED_WRITER = """
import sys
from pathlib import Path
from specfleet_common.model import store

def pause(file, blocks, index):
    print(file.write(b"half"), file.flush(), flush=True)
    sys.stdin.read()

store._write_entry = pause
entry = store.Entry(1, [memoryview(bytes(9999))])
store.Store(Path(sys.argv[1]), 10**8).write(["weights", "a"], {"a": "b"}, entry)
"""


def entry(*blocks, values=None):
    return Entry(values, [memoryview(block) for block in blocks])


def contents(store, key=KEY):
    found = store.read(key, STAMPS)
    return found and [bytes(block) for block in found.blocks]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache", 10**8)


def test_an_entry_is_found_by_its_key_and_stamps_and_only_by_its_owner(store):
    assert store.write(KEY, STAMPS, entry(*BLOCKS, values={"é": [1.5]}))
    assert contents(store) == BLOCKS
    assert store.read(KEY, STAMPS).values == {"é": [1.5]}
    assert store.read(["weights", "b"], STAMPS) is None
    assert store.read(KEY, {"model.safetensors": "1 2 4"}) is None
    assert [file.stat().st_mode & 0o777 for file in store.folder.iterdir()] == [0o600]


def test_another_release_has_other_entries(store, monkeypatch):
    store.write(KEY, STAMPS, entry(b"abc"))
    monkeypatch.setattr(module, "_release", lambda: "later")
    assert contents(store) is None


@pytest.mark.parametrize("place", [0, 5000, 2_300_000, -100, -16, -9, -1])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_entry_is_never_given_out(store, place, is_cut):
    store.write(KEY, STAMPS, entry(*BLOCKS))
    (file,) = store.folder.iterdir()
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data[:place] if is_cut else data)
    assert contents(store) is None
    assert not file.exists()


def test_the_entry_used_longest_ago_makes_room_and_stays_readable_to_its_user(tmp_path):
    store = Store(tmp_path, 250_000)
    (other := tmp_path / "notes.txt").write_text("not ours")
    for age, name in enumerate("ab"):
        store.write(["weights", name], STAMPS, entry(name.encode() * 100_000))
        held = store.read(["weights", name], STAMPS)
        os.utime(store._path(["weights", name]), (age, age))
    assert contents(store)
    assert store.write(["weights", "c"], STAMPS, entry(b"c" * 100_000))
    assert [bool(contents(store, ["weights", name])) for name in "abc"] == [True, False, True]
    assert bytes(held.blocks[0]) == b"b" * 100_000

    assert not store.write(["weights", "d"], STAMPS, entry(bytes(300_000)))
    assert len(list(tmp_path.iterdir())) == 3  # what cannot fit evicts nothing
    assert other.exists()


def test_the_users_own_files_in_the_folder_are_neither_counted_nor_deleted(tmp_path):
    others = [tmp_path / name for name in ("film.mp4.partial", "diary-1.entry")]
    for other in others:
        other.write_bytes(bytes(100_000))
    assert Store(tmp_path, 50_000).write(KEY, STAMPS, entry(b"abc"))
    assert all(other.exists() for other in others)


def test_two_users_of_a_folder_do_not_replace_each_others_entries(store, monkeypatch):
    for user in (1, 2):
        monkeypatch.setattr(os, "getuid", lambda user=user: user)
        store.write(KEY, STAMPS, entry(b"abc"))
    assert len(list(store.folder.iterdir())) == 2


def test_a_full_disk_or_an_unwritable_folder_costs_a_warning(store, tmp_path, monkeypatch, caplog):
    def run_out(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    assert not Store(tmp_path / "file" / "cache", 10**8).write(KEY, STAMPS, entry(b"abc"))
    monkeypatch.setattr(module, "_write_entry", run_out)
    assert not store.write(KEY, STAMPS, entry(b"abc"))
    monkeypatch.setattr(module.shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    assert not store.write(KEY, STAMPS, entry(b"abc"))
    assert not list(store.folder.iterdir())
    for cause in ("Not a directory", "No space left", "nearly full"):
        assert cause in caplog.text


def test_readers_and_writers_at_once_see_only_whole_entries(store):
    def write_and_read(number):
        assert store.write(KEY, STAMPS, entry(bytes([number]) * 50_000, bytes([number])))
        first, second = contents(store)
        return first == second * 50_000

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(24)))
    assert len(list(store.folder.iterdir())) == 1


@pytest.mark.slow
def test_a_killed_writer_s_file_is_cleared_away_and_a_live_one_s_is_not(store):
    command = [sys.executable, "-c", PAUSED_WRITER, store.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        assert store.read(KEY, {"a": "b"}) is None
        store.write(["weights", "b"], STAMPS, entry(b"abc"))
        assert len(list(store.folder.glob("*.partial"))) == 1
        writer.send_signal(signal.SIGKILL)
    assert store.write(KEY, STAMPS, entry(b"abc"))
    assert [file.suffix for file in store.folder.iterdir()] == [".entry"] * 2


def test_the_settings_choose_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store.of(load_settings({"cache_gb": 0})) is None
    assert Store.of(load_settings({"cache_gb": 2})) == Store(tmp_path / "specfleet/models", 2e9)
    assert Store.of(load_settings({"cache_gb": 2, "cache_dir": tmp_path})).folder == tmp_path


def test_stamps_notice_a_file_that_keeps_its_size_and_date_but_not_a_log(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"old")
    before, status = stamp_files(str(tmp_path), None), weights.stat()
    (tmp_path / "training.log").write_text("step 1")
    assert stamp_files(str(tmp_path), None) == before
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # the clock ticks in milliseconds
        weights.write_bytes(b"new")
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp_files(str(tmp_path), None) != before
