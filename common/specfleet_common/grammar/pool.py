"""A role's grammars. Each is compiled in a child of a sandbox, and the recent ones are kept."""

import asyncio
import hashlib
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from specfleet_common.grammar.compiler import GrammarCompiler, describe
from specfleet_common.grammar.matchers import TRANSLATE_S, Matchers
from specfleet_common.grammar.remote import RemoteGrammar, Session
from specfleet_common.grammar.state import GrammarSpec, GrammarState, GrammarUse
from specfleet_common.sandbox.lines import Line
from specfleet_common.sandbox.owner import Child, ChildEndedError, Queue, Sandbox

MAX_IDLE_CHILDREN = 32
MAX_CACHED_SOURCES = 128
MAX_CACHED_BYTES = 16 * 2**20

# Roles that run in one process share a fork server, and so the work of reading the tokenizer.
_sandbox_for = lru_cache(maxsize=8)(Sandbox)


class GrammarPool:
    """A role's grammars for one tokenizer. It is for one thread.

    Making it starts a fork server, which sets up in the background. `imports` are the modules
    that the functions given to `compile` need.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        eos_tokens: Sequence[int],
        imports: tuple[str, ...] = (),
    ) -> None:
        self._sandbox = _sandbox_for(
            Matchers, describe(tokenizer), vocab_size, tuple(eos_tokens), imports
        )
        self._queue = Queue(self._sandbox)
        self._grammars: WeakValueDictionary[str, RemoteGrammar] = WeakValueDictionary()
        self._recent: OrderedDict[RemoteGrammar, None] = OrderedDict()  # with a child, oldest first
        self._sources: OrderedDict[bytes, str] = OrderedDict()
        self._compiling: dict[bytes, asyncio.Task[str]] = {}
        self._num_waiting = Counter[bytes]()

    def wait_until_ready(self) -> None:
        self._sandbox.wait_until_ready()

    async def compile(
        self, write: Callable[[GrammarCompiler], str], field: str, tenant: str = ""
    ) -> str:
        """Has a child write a grammar's source and compile it. Gives the source, or refuses it.

        Calls with equal pickles share the work, which ends when the last of them is cancelled.
        """
        pickled = pickle.dumps((write, field))
        key = hashlib.sha256(pickled).digest()
        if key in self._sources:
            self._sources.move_to_end(key)
            return self._sources[key]
        if key not in self._compiling:
            line = Line.of(len(pickled), tenant)
            self._compiling[key] = asyncio.create_task(self._compile(key, write, field, line))
        self._num_waiting[key] += 1
        try:
            return await asyncio.shield(self._compiling[key])
        finally:
            self._num_waiting[key] -= 1
            if not self._num_waiting[key]:
                del self._num_waiting[key]
                self._compiling.pop(key).cancel()

    def start(self, spec: GrammarSpec) -> GrammarState:
        """Gives a request's first state at once. The grammar is compiled when it is needed."""
        return GrammarState(GrammarUse(spec, self._grammar(spec.source)), spec.reasoning)

    def close(self) -> None:
        while self._recent:
            self._recent.popitem()[0].close()

    async def _compile(
        self, key: bytes, write: Callable[[GrammarCompiler], str], field: str, line: Line
    ) -> str:
        try:
            source, child = await self._queue.run_and_keep(
                Matchers.translate, write, field, cpu_s=TRANSLATE_S, line=line
            )
        except ChildEndedError as ending:
            raise ending.refusal("to compile", field) from None
        if (grammar := self._grammar(source)).session:
            self._sandbox.give_back(child)
        else:
            self._keep(grammar)
            grammar.session = Session(child)
        sources = self._sources
        sources[key] = source
        while (
            len(sources) > MAX_CACHED_SOURCES or sum(map(len, sources.values())) > MAX_CACHED_BYTES
        ):
            sources.popitem(last=False)
        return source

    def _grammar(self, source: str) -> RemoteGrammar:
        grammar = self._grammars.get(source)
        if grammar is None or grammar.refusal:
            grammar = self._grammars[source] = RemoteGrammar(source, self._spawn)
        elif grammar in self._recent:
            self._recent.move_to_end(grammar)
        return grammar

    def _spawn(self, grammar: RemoteGrammar) -> Child:
        self._keep(grammar)
        return self._sandbox.spawn()

    def _keep(self, grammar: RemoteGrammar) -> None:
        """Notes a grammar that is getting a child, and frees the children that are idle longest."""
        self._recent.pop(grammar, None)
        idle = [other for other in self._recent if other.is_idle]
        for other in idle[: max(0, len(idle) + 1 - MAX_IDLE_CHILDREN)]:
            del self._recent[other]
            if child := other.release():
                self._sandbox.give_back(child)
        self._recent[grammar] = None
