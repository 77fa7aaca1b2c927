"""The file behind a command's `--plot`. matplotlib is optional, and imported only for this."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from specfleet.console.files import fatal_on_os_error
from specfleet_common.errors import FatalError, quote

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Fails now if `save_figure` would, and leaves the path as it was."""
    if path.suffix.lower() not in _SUFFIXES:
        raise FatalError(f"--plot must end in .png, .svg or .pdf, got {quote(str(path))}")
    with fatal_on_os_error(f"--plot: cannot write {quote(str(path))}"):
        is_new = not (path.exists() or path.is_symlink())
        path.open("ab").close()
        if is_new:
            path.unlink()
    try:
        import_module("matplotlib")
    except ImportError as error:
        raise FatalError(
            "--plot needs matplotlib: in a clone of specfleet, run pip install '.[plot]'"
        ) from error


def save_figure(figure: "Figure", path: Path) -> None:
    with fatal_on_os_error(f"--plot: cannot write {quote(str(path))}"):
        figure.savefig(path, dpi=130)
