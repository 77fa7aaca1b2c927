"""Tells a head from a model, and reads its card."""

from typing import TYPE_CHECKING, Any

from specfleet_common.model.card import ModelCard
from specfleet_common.model.gguf.names import find_file, is_gguf
from specfleet_common.model.heads import assistant, mtp
from specfleet_common.model.heads.base import HeadCard
from specfleet_common.model.hub_cache import is_cached

if TYPE_CHECKING:
    from specfleet_common.model.gguf.file import GgufFile


def is_head(name: str, revision: str | None) -> bool:
    """Tells a head from a model by its config or header. Raises if that cannot be read."""
    from specfleet_common.model.heads import speculator_kinds as speculators  # as in `_open_gguf`

    if is_gguf(name):
        file = _open_gguf(name, revision)
        architectures = (assistant.ASSISTANT_ARCHITECTURE, *speculators.GGUF_READERS)
        return file.architecture in architectures or file.has_only_mtp
    values = _config_values(name, revision)
    is_speculator = bool(speculators.speculator_kind(values))
    return is_speculator or mtp.is_mtp(values) or assistant.is_assistant(values)


def has_head(target: ModelCard, revision: str | None) -> bool:
    """Tells whether the target's files hold layers that predict further tokens (MTP)."""
    return mtp.has_mtp(target, revision)


def load_head_card(name: str, revision: str | None, target: ModelCard) -> HeadCard:
    """Reads a head, or with the target's name, the target's. Raises ValueError unless it fits."""
    from specfleet_common.model.heads import speculator_kinds as speculators  # as in `_open_gguf`

    if name == target.identity.name:
        return mtp.read_targets_mtp(revision, target)
    if is_gguf(name):
        file = _open_gguf(name, revision)
        if file.architecture == assistant.ASSISTANT_ARCHITECTURE:
            return assistant.read_assistant_file(name, revision, file, target)
        if file.architecture in speculators.GGUF_READERS:
            return speculators.read_speculator_gguf(name, file, target)
        return mtp.read_mtp_file(name, revision, file, target)
    values = _config_values(name, revision)
    if mtp.is_mtp(values):
        return mtp.read_mtp(name, revision, values, target)
    if assistant.is_assistant(values):
        return assistant.read_assistant(name, revision, values, target)
    return speculators.read_speculator(name, revision, values, target)


def _open_gguf(name: str, revision: str | None) -> "GgufFile":
    # Importing numpy and gguf takes time, which `status` and `--help` should not pay.
    from specfleet_common.model.gguf.file import open_file

    return open_file(find_file(name, revision))


def _config_values(name: str, revision: str | None) -> dict[str, Any]:
    # Importing transformers takes seconds, which `status` and `--help` should not pay.
    from transformers import PreTrainedConfig

    values, _ = PreTrainedConfig.get_config_dict(
        name, revision=revision, local_files_only=is_cached(name, revision)
    )
    return dict(values)
