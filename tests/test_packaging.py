"""What an installation holds, and what it relies on."""

import ast
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]


def imported_names():
    for file in (file for package in PACKAGES for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_installed_package_has_a_name_of_ours():
    assert {package.name.partition("_")[0] for package in PACKAGES} == {"specfleet"}


def test_a_library_whose_private_parts_we_import_is_pinned_to_one_minor_release():
    private = {name.partition(".")[0] for name in imported_names() if "._" in name} - {"specfleet"}
    assert "redis" in private
    pins = {one.name: one.specifier for one in map(Requirement, PROJECT["project"]["dependencies"])}
    distributions = packages_distributions()
    for module in private:
        name = distributions[module][0]
        major, minor = Version(version(name)).release[:2]
        assert f"{major}.{minor + 1}" not in pins[name], name
