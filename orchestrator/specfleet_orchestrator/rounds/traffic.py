"""What this orchestrator's requests ask of one target, and so what shares its passes."""

from typing import NamedTuple

from specfleet_orchestrator.routing.worker import RemoteWorker


class LatestJob(NamedTuple):
    """A request's latest job on a target."""

    num_rows: int  # 0 during a prefill
    num_tokens: int  # of its context
    had_drafter: bool = False


class SharedPass(NamedTuple):
    """The rounds that the lockstep let through together."""

    num_requests: int = 1
    num_rows: int = 1
    has_prompts: bool = False  # other requests' prefills ride on it
    had_drafter: bool = False  # some round did, and the others were held for it
    held_s: float = 0.0  # how long the lockstep held this one


class Traffic:
    """The latest job of each of our requests on one target."""

    def __init__(self) -> None:
        self.jobs: dict[str, LatestJob] = {}

    def shared_pass(self, held_s: float) -> SharedPass:
        rows, _, drafters = zip(*self.jobs.values(), strict=True)
        num_prompts = rows.count(0)
        num_rounds = max(1, len(rows) - num_prompts)
        return SharedPass(num_rounds, max(1, sum(rows)), num_prompts > 0, any(drafters), held_s)

    def outgrows(self, target: RemoteWorker, num_tokens: int) -> bool:
        """Whether its requests, one of which has `num_tokens`, need more KV than it has.

        The sum counts a shared prefix many times, so the target's own figure has to agree.
        Other orchestrators' requests are taken to be as long as ours.
        """
        member = target.member
        if not (member.kv_tokens and member.free_kv_tokens < num_tokens and self.jobs):
            return False
        mean_tokens = sum(job.num_tokens for job in self.jobs.values()) / len(self.jobs)
        return mean_tokens * (len(self.jobs) + target.others) > member.kv_tokens
