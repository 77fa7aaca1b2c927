"""What every request's rounds share."""

from collections import defaultdict
from dataclasses import dataclass, field

from common.drafting.calibration import Calibration
from common.settings import OrchestratorSettings
from orchestrator.exchange import Exchange
from orchestrator.routing import Router


@dataclass(frozen=True)
class Fleet:
    router: Router
    exchange: Exchange
    settings: OrchestratorSettings
    # For lookup without a drafter, by kind of request.
    calibrations: defaultdict[tuple[bool, ...], Calibration] = field(
        default_factory=lambda: defaultdict(Calibration)
    )
