"""Whether a drafter's process has a model to run.

`python -m specfleet.local.drafter_choice` answers by its exit code, so that a launcher need not
import transformers.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from specfleet.local import signals
from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, ModelIdentity
from specfleet_common.model.drafters import (
    AUTO,
    DEFAULT_DRAFTER,
    NONE,
    choose_drafter,
    load_target_card,
)
from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import is_head, open_card, recall_card
from specfleet_common.model.stored_costs import StoredCosts
from specfleet_common.settings import Settings, TargetSettings, load_settings
from specfleet_common.telemetry.logs import configure_logging

NOTHING_TO_RUN = 5  # this module's exit code


class NothingToRunError(Exception):
    """Says why a drafter's process has no model. That is no failure of the fleet."""


@dataclass(frozen=True)
class Choice:
    """The model that a drafter's process runs."""

    name: str
    target: ModelCard | None = None  # if it had to be read


def choose_model(settings: Settings, served: ModelIdentity | None) -> Choice:
    """Chooses for the fleet's model, if one is `served`, or else for the settings' target."""
    draft = settings.draft
    if draft.model_name == NONE:
        raise NothingToRunError("the draft model is none")
    choice = _choose_relative(settings, served) if draft.model_name == AUTO else None
    choice = choice or Choice(draft.model_name)
    if is_head(draft.model_copy(update={"model_name": choice.name}), Store.of(settings)):
        raise NothingToRunError(f"{choice.name} is a head, which runs in the targets")
    return choice


def recall_roles(settings: Settings, *, wants_drafter: bool) -> list[str] | None:
    """Gives the workers' roles if the store has all their costs, so that none will time a pass."""
    if not (store := Store.of(settings)) or not (target := recall_card(settings.target, store)):
        return None
    name = choose_drafter(settings.draft, target)
    if name and StoredCosts(store, settings.target, head=name).read():
        return ["target"]
    if not StoredCosts(store, settings.target).read():
        return None
    if not (name and wants_drafter):
        return ["target"]
    draft = settings.draft.model_copy(update={"model_name": name})
    return ["target", "draft"] if StoredCosts(store, draft).read() else None


def _choose_relative(settings: Settings, served: ModelIdentity | None) -> Choice:
    if (served.name if served else settings.target.model_name) == TargetSettings().model_name:
        return Choice(DEFAULT_DRAFTER)
    try:
        target = load_target_card(
            settings.target, served, partial(open_card, store=Store.of(settings))
        )
    except FatalError:
        if served is None:
            raise
        # It lies on another machine. The fleet's records still tell whether this one fits.
        return Choice(DEFAULT_DRAFTER)
    name = choose_drafter(settings.draft, target, settings.target.revision)
    if name is None:
        raise NothingToRunError(f"no small relative of {target.identity.name} is known")
    if name == target.identity.name:
        raise NothingToRunError(f"{name} has its own head, which runs in the targets")
    return Choice(name, target)


if __name__ == "__main__":
    signals.stop_on_signals()
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        with suppress(signals.Stopped, FatalError):  # which the roles report
            configure_logging(given := load_settings({}), "draft")
            choose_model(given, None)
    except NothingToRunError:
        sys.exit(NOTHING_TO_RUN)
