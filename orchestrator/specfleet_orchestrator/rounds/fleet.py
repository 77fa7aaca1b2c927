"""What every request's rounds share."""

from collections import defaultdict
from dataclasses import dataclass, field

from specfleet_common.drafting.calibration import Calibration
from specfleet_common.settings import OrchestratorSettings
from specfleet_orchestrator.routing.exchange import Exchange
from specfleet_orchestrator.routing.router import Router


@dataclass(frozen=True)
class FleetView:
    """The workers as this orchestrator sees them, and the means to reach them."""

    router: Router
    exchange: Exchange
    settings: OrchestratorSettings
    # For lookup without a drafter, by kind of request.
    calibrations: defaultdict[tuple[bool, ...], Calibration] = field(
        default_factory=lambda: defaultdict(Calibration)
    )
