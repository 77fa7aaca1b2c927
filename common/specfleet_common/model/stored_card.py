"""Keeps what a worker needs of a model's card, which spares its next start transformers."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from specfleet_common.model.card import ModelCard, ModelIdentity, load_card
from specfleet_common.model.drafters import NONE, choose_drafter, names_head
from specfleet_common.model.hub_cache import may_lack_card_files
from specfleet_common.model.stamps import Stamps, stamp_files
from specfleet_common.model.store import Entry, Store
from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings

_KEPT = ("vocab_size", "max_context", "generation", "hidden_size", "added_tokens", "auto_drafter")


class StoredCard(ModelCard):
    """A card from the store. It reads the model's files only if it is asked for what they hold."""

    def __init__(self, settings: WorkerSettings, entry: Entry, stamps: Stamps) -> None:
        values = entry.values
        vars(self).update(  # since a card is frozen
            {name: values[name] for name in _KEPT},
            identity=ModelIdentity(**values["identity"]),
            eos_tokens=tuple(values["eos_tokens"]),
            tokenizer_json=str(entry.blocks[0], "utf-8"),
            stamps=stamps,
            _settings=settings,
        )

    @cached_property
    def _whole(self) -> ModelCard:
        return load_card(vars(self)["_settings"])

    config: Any = property(lambda self: self._whole.config)
    tokenizer: Any = property(lambda self: self._whole.tokenizer)
    gguf: Any = property(lambda self: self._whole.gguf)
    is_multimodal: Any = property(lambda self: self._whole.is_multimodal)


def recall_card(settings: WorkerSettings, store: Store | None) -> ModelCard | None:
    stamps = _stamp(settings) if store else {}
    entry = store.read(_key(settings), stamps) if store and stamps else None
    return StoredCard(settings, entry, stamps) if entry else None


def open_card(settings: WorkerSettings, store: Store | None) -> ModelCard:
    """Recalls a model's card, or else reads it and stores it."""
    if not store:
        return load_card(settings)
    if recalled := recall_card(settings, store):
        return recalled
    before = _stamp(settings)
    card = load_card(settings)
    if isinstance(settings, TargetSettings):
        drafter = choose_drafter(DraftSettings(), card, settings.revision)
        card = replace(card, auto_drafter=drafter or NONE)
    stamps = _stamp(settings)
    is_unchanged = before.items() <= stamps.items()  # though files may have downloaded
    # With the hub out of reach, transformers goes without the files that it can spare.
    if is_unchanged and not may_lack_card_files(settings.model_name, settings.revision):
        values = {name: getattr(card, name) for name in (*_KEPT, "eos_tokens")}
        values["identity"] = asdict(card.identity)
        blocks = [memoryview(card.tokenizer_json.encode())]
        store.write(_key(settings), stamps, Entry(values, blocks))
    return replace(card, stamps=before or stamps)


def is_head(settings: DraftSettings, store: Store | None) -> bool:
    """Tells a head from a model. Only a model has a card."""
    return not recall_card(settings, store) and names_head(settings.model_name, settings.revision)


def _key(settings: WorkerSettings) -> list[object]:
    is_target = isinstance(settings, TargetSettings)
    return ["card", is_target, settings.model_name, settings.revision, settings.max_context]


def _stamp(settings: WorkerSettings) -> Stamps:
    return stamp_files(settings.model_name, settings.revision, with_downloads=False)
