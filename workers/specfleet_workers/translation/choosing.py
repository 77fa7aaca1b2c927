"""Decides whether a drafter has to translate, and refuses one that cannot."""

from functools import partial

from specfleet_common.errors import DrafterRefusedError, FatalError
from specfleet_common.model.card import ModelCard, ModelIdentity
from specfleet_common.model.drafters import load_target_card
from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import open_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.translation.translator import Translator


def choose_translator(
    drafter: ModelCard,
    settings: TargetSettings,
    served: ModelIdentity | None,
    target: ModelCard | None = None,
    store: Store | None = None,
) -> Translator | None:
    """Gives None if the drafter has the target's tokens, or if nothing names a target yet.

    `served` is the fleet's model, and `target` its card, if the caller has read that.
    """
    if served and served.token_map == drafter.identity.token_map:
        return None
    if not (served or target or "model_name" in settings.model_fields_set):
        return None
    try:
        target = target or load_target_card(settings, served, partial(open_card, store=store))
    except FatalError as error:
        if served is None:
            raise
        raise DrafterRefusedError(
            f"{drafter.identity.name} cannot draft for {served.name}: their tokens differ, and to "
            f"translate it needs a copy of the target's tokenizer, as --target-model; {error}"
        ) from error
    is_same = target.identity.token_map == drafter.identity.token_map
    return None if is_same else Translator(drafter, target)
