"""The releases that today's code must go on from: their recorded files, and their source."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
RECORDED = HERE / "recorded"
# Random weights, committed because torch's random numbers may change. Every release is recorded
# with it, so it must never change itself.
MODEL = HERE / "model"
# Files hold the model's name, so it has one that is the same on every machine.
MODEL_NAME = "specfleet-tests/tiny"
NAMESPACE = "released"  # trace ids derive from it
SPECFLEET = [sys.executable, "-P", "-m", "specfleet"]


@dataclass(frozen=True)
class Release:
    commit: str

    @property
    def folder(self):
        return RECORDED / self.commit

    def read(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def is_in_git(self):
        command = ["git", "-C", CHECKOUT, "cat-file", "-e", f"{self.commit}^{{commit}}"]
        return shutil.which("git") and not subprocess.run(command, capture_output=True).returncode

    def unpack_source(self, folder):
        archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", self.commit])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        return folder


def recorded_releases():
    return [Release(folder.name) for folder in sorted(RECORDED.iterdir()) if folder.is_dir()]


def environment_for(source, scratch):
    """Variables for a process that runs the code in `source`, with the model under its name."""
    repository = scratch / "hub" / f"models--{MODEL_NAME.replace('/', '--')}"
    revision = "0" * 40
    shutil.copytree(MODEL, repository / "snapshots" / revision, dirs_exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(revision)
    # Later releases keep a package inside each role's folder.
    roots = [source, *(package.parent for package in sorted(source.glob("*/specfleet_*")))]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "SPECFLEET_NAMESPACE": NAMESPACE,
        "SPECFLEET_GATEWAY_PORT": "0",
        # With a measured budget, so small a model might never be given a tree.
        "SPECFLEET_TARGET_TREE_ROWS": "64",
        "SPECFLEET_ORCHESTRATOR_MAX_TREE_NODES": "2",
        "SPECFLEET_ORCHESTRATOR_DRAFT_TIMEOUT_S": "60",
    }
    for role in ("DRAFT", "TARGET"):
        variables[f"SPECFLEET_{role}_MODEL_NAME"] = MODEL_NAME
        variables[f"SPECFLEET_{role}_DEVICE"] = "cpu"
        variables[f"SPECFLEET_{role}_THREADS"] = "1"
        variables[f"SPECFLEET_{role}_KV_CACHE_GB"] = "0.25"
    return variables
