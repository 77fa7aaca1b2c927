"""The owner's side of a grammar's child: its calls, and a new child when one has ended."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakSet

from specfleet_common.errors import RequestError, first_line
from specfleet_common.grammar.matchers import MAX_FOLLOWED, STEP_S, Matchers, compile_s
from specfleet_common.sandbox.notices import TICK_S
from specfleet_common.sandbox.owner import MAX_LOSSES, Child, ChildEndedError


class Session:
    """One child's life, and the matchers that it holds."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self.numbers = count(1, MAX_FOLLOWED + 1)
        self.num_held = 0
        self.dropped: list[int] = []  # the child hears of these with the next call

    def take_dropped(self) -> list[int]:
        taken = [self.dropped.pop() for _ in range(len(self.dropped))]  # other threads may add
        self.num_held -= len(taken)
        return taken


class Held:
    """A matcher that a child holds for as long as this lives."""

    __slots__ = ("__weakref__", "number", "session")

    def __init__(self, session: Session, number: int) -> None:
        self.session = session
        self.number = number
        session.num_held += 1

    def __del__(self) -> None:
        self.session.dropped.append(self.number)


@dataclass
class Call:
    """A call to a child, and what to do with its outcome, whoever happens to read that."""

    owner: object
    function: Callable[..., Any]
    args: tuple[Any, ...]
    on_result: Callable[[Any], None]
    on_ending: Callable[[ChildEndedError], None]


class RemoteGrammar:
    """A grammar that is compiled in a child. All of a role's requests for it share that child."""

    def __init__(self, source: str, spawn: Callable[["RemoteGrammar"], Child]) -> None:
        self.source = source
        self.session: Session | None = None
        self.refusal: RequestError | None = None  # why it has no child, and will get none
        self.users: WeakSet[object] = WeakSet()
        self._spawn = spawn
        self._call: Call | None = None
        self._sent_at = 0.0
        self._num_losses = 0

    @property
    def is_idle(self) -> bool:
        """Whether no request would have to replay its tokens if the child ended."""
        session = self.session
        if not (session and self.users):
            return True
        return not self._call and session.num_held == len(session.dropped)

    @property
    def is_compiling(self) -> bool:
        return self._call is not None and self._call.owner is self

    @property
    def busy_s(self) -> float:
        return self.session.child.busy_s if self.session else 0.0

    def get_ready(self, wait_s: float = math.inf) -> bool:
        """Returns whether it can take a call, or is refused. Starts a child if it needs one.

        With a limit, it waits only while the running call is no older than that and is not slow.
        """
        while not self.refusal:
            if not self.session:
                self.session = Session(self._spawn(self))
                args = self.source, "grammar"
                call = Call(self, Matchers.compile, args, lambda _: None, self._refuse)
                self.send(call, 2 * compile_s(self.source))  # it has been admitted
            if not self._call:
                break
            left_s = self._sent_at + wait_s - time.monotonic()
            if not self.session.child.poll(left_s, math.inf if wait_s == math.inf else TICK_S):
                return False
            self._collect(self._call, self.session.child)
        return True

    def send(self, call: Call, cpu_s: float = STEP_S) -> None:
        assert self.session
        assert not self._call
        self._call = call
        self._sent_at = time.monotonic()
        self.session.child.send(call.function, *call.args, cpu_s=cpu_s)

    async def changed(self) -> None:
        """Returns once there may be news of the running call."""
        if self._call and self.session:
            await self.session.child.changed()

    def wait(self, timeout_s: float) -> None:
        """Waits for the running call, however slow it is."""
        if self._call and self.session:
            self.session.child.poll(timeout_s)

    def leave(self, user: object) -> None:
        """Stops any work that only `user` wants. Other users then replay in a new child."""
        self.users.discard(user)
        if self._call and self.session and (self._call.owner is user or not self.users):
            if self.session.child.poll():
                self._collect(self._call, self.session.child)
            else:
                self.close()

    def release(self) -> Child | None:
        """Gives up its child. Requests that go on replay their tokens in another."""
        child = self.session.child if self.session else None
        self.session = None
        self._call = None
        return child

    def close(self) -> None:
        if child := self.release():
            child.close()

    def _collect(self, call: Call, child: Child) -> None:
        self._call = None
        try:
            result = child.result()
        except ChildEndedError as ending:
            self.close()
            if ending.cause != "lost":
                call.on_ending(ending)
                return
            self._num_losses += 1
            if self._num_losses == MAX_LOSSES:
                self._refuse(ending)
        except RequestError as error:
            self.close()
            self.refusal = RequestError(error.code, error.detail)
        except Exception as error:  # it ends the grammar's requests, and never their role
            self.close()
            self.refusal = RequestError("internal", first_line(error))
        else:
            if call.owner is not self:  # a child that only compiled has got nobody further
                self._num_losses = 0
            call.on_result(result)

    def _refuse(self, ending: ChildEndedError) -> None:
        self.refusal = ending.refusal("to compile")
