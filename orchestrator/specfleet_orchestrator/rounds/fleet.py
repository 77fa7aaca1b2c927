"""What every request's rounds share."""

from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from specfleet_common.drafting.acceptance import Acceptance
from specfleet_common.settings import OrchestratorSettings
from specfleet_orchestrator.rounds.traffic import Traffic
from specfleet_orchestrator.routing.exchange import Exchange
from specfleet_orchestrator.routing.router import Router
from specfleet_orchestrator.routing.worker import RemoteWorker


@dataclass(frozen=True)
class FleetView:
    """The workers as this orchestrator sees them, and the means to reach them."""

    router: Router
    exchange: Exchange
    settings: OrchestratorSettings
    # By kind of request.
    acceptances: defaultdict[tuple[bool, ...], Acceptance] = field(
        default_factory=lambda: defaultdict(Acceptance)
    )
    traffic: WeakKeyDictionary[RemoteWorker, Traffic] = field(default_factory=WeakKeyDictionary)
    # Those that have ever been late. The router hides one while it rests.
    late_drafters: WeakSet[RemoteWorker] = field(default_factory=WeakSet)
