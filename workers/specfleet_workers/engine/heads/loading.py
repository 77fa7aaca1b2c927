"""From a head's name to a head."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, explain_failure
from specfleet_common.model.heads.assistant import AssistantCard
from specfleet_common.model.heads.card import load_head_card
from specfleet_common.model.heads.dflash import DFlashCard
from specfleet_common.model.heads.eagle3 import Eagle3Card
from specfleet_common.model.heads.mtp import MtpCard
from specfleet_common.settings import DraftSettings
from specfleet_workers.engine.head import Head, warn_of_head
from specfleet_workers.engine.heads.assistant import AssistantHead, open_assistant
from specfleet_workers.engine.heads.dflash import DFlashHead
from specfleet_workers.engine.heads.eagle3 import Eagle3Head
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.mtp import MtpHead, open_mtp
from specfleet_workers.engine.heads.source import HeadSource
from specfleet_workers.engine.heads.speculator_weights import open_speculator
from specfleet_workers.engine.quantiser.choosing import choose_recipe
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.progress import LoadingProgress
from specfleet_workers.engine.weights.source import matrix_sizes

# For each kind of card: what opens its weights, and what makes the head of them.
_KINDS: dict[type, tuple[Callable[[Any], HeadSource], Callable[[Any, Packer, Ends], Head]]] = {
    AssistantCard: (open_assistant, AssistantHead),
    DFlashCard: (open_speculator, DFlashHead),
    Eagle3Card: (open_speculator, Eagle3Head),
    MtpCard: (open_mtp, MtpHead),
}


def load_head(settings: DraftSettings, target: ModelCard, beside: Packer) -> Head | None:
    """Packs a head on the kernels of the target, which `beside` is about to pack.

    A head that does not load, or fit, costs a warning.
    """
    name = settings.model_name
    skeleton = beside.source.skeleton
    table = skeleton.get_input_embeddings()
    path = next(path for path, module in skeleton.named_modules() if module is table)
    try:
        with explain_failure(name, settings.revision, kind="head"):
            card = load_head_card(name, settings.revision, target)
            open_weights, make_head = _KINDS[type(card)]
            source = open_weights(card)
            recipe = choose_recipe(settings, beside.device)
            if recipe and (beside.kernels[0].name == "native" or settings.quantize != "auto"):
                source.quantise(recipe)
            total = sum(matrix_sizes(source).values())
            with closing(LoadingProgress(name, total, is_shown=False)) as progress:
                packer = replace(beside, source=source, progress=progress)
                return make_head(card, packer, Ends(beside.made, path, target.vocab_size))
    except FatalError as error:
        warn_of_head(name, str(error))
        return None
