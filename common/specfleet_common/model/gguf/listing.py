"""What the names of a repo's files say: which are models, of which type, and in which shards."""

import re

from specfleet_common.errors import quote

_SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# A type as files are named for it: Q4_K_M, UD-IQ2_XXS, BF16.
_TYPE = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
# Files that lie beside a model, and are named for a type too.
_COMPANION = re.compile(r"mmproj|(^|/)imatrix[^/]*$", re.IGNORECASE)
_HEAD = re.compile(r"(^|/)(mtp|dflash|eagle3)-[^/]*$", re.IGNORECASE)
_CHECKPOINT = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")


def choose(files: list[str], wanted: str, *, is_strict: bool = False) -> str:
    """Finds the file with that path, or else that type, or else that type but for its spelling.

    A drafting head that lies beside models is found only by its path. `is_strict` is for a
    list of only some files, where a near match could hide the right one.
    """
    if not (models := _models(files)):
        raise ValueError("it holds no GGUF model")
    if is_strict:
        models = [f for f in models if _type_of(f) == wanted.upper() and not _HEAD.search(f)]
    for matches in (
        [file for file in _weights(files) if file.upper() == wanted.upper()],
        [file for file in models if _type_of(file) == wanted.upper()],
        [file for file in models if _plain(_type_of(file)) == _plain(wanted.upper())],
    ):
        if len(matches) > 1:
            names = ", ".join(matches)
            raise ValueError(f"several files are {wanted}; put one in the type's place: {names}")
        if matches:
            return matches[0]
    raise ValueError(f"it has no file of the type {quote(wanted)}; choose from {list_types(files)}")


def list_types(files: list[str]) -> str:
    return ", ".join(sorted({_type_of(file) for file in _models(files)}))


def is_only_gguf(files: list[str]) -> bool:
    return bool(_models(files)) and not any(map(_CHECKPOINT.fullmatch, files))


def names_quantised(name: str) -> bool:
    """Tells whether a file's name, or `REPO:TYPE`, gives a type that is not a plain float."""
    return bool(re.fullmatch(r"(UD-)?([IT]?Q\d|MXFP4|NVFP4)\w*", _type_of(name)))


def shard_names(name: str) -> list[str]:
    """Lists the shards of which `name` is one, in order."""
    if not (suffix := _SHARD_SUFFIX.search(name)):
        return [name]
    numbers = range(1, max(1, int(suffix[2])) + 1)
    return [f"{name[: suffix.start(1)]}{n:05}{name[suffix.end(1) :]}" for n in numbers]


def _models(files: list[str]) -> list[str]:
    """Picks the models' files or, if there are none, the heads'."""
    found = _weights(files)
    return [file for file in found if not _HEAD.search(file)] or found


def _weights(files: list[str]) -> list[str]:
    """Picks a file for each model or head. Of one that is both whole and split, the whole."""
    found = (
        file for file in files if file.lower().endswith(".gguf") and not _COMPANION.search(file)
    )
    by_model: dict[str, str] = {}
    for file in sorted(found, key=lambda file: (len(file), file)):
        by_model.setdefault(_SHARD_SUFFIX.sub("", file), file)
    return sorted(by_model.values())


def _type_of(file: str) -> str:
    """Gives the last type in a file's path, or else the path."""
    types: list[str] = _TYPE.findall(_SHARD_SUFFIX.sub("", file).upper())
    return types[-1] if types else file


def _plain(kind: str) -> str:
    return re.sub(r"^UD-|(?<=^F)P", "", kind)
