"""What a constrained request does around each pass: jump at the root, graft, and respell."""

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.errors import RequestError
from specfleet_common.grammar.state import GrammarState
from specfleet_orchestrator.rounds.graft import graft
from specfleet_orchestrator.rounds.planner import JumpPlanner
from specfleet_orchestrator.state import RequestState

_RECENT_TOKENS = 8


class JumpForward:
    """The grammar's part in one request's rounds.

    Each method asks for all its masks before it changes anything, so it can be tried again.
    """

    def __init__(self, state: RequestState, planner: JumpPlanner) -> None:
        self._state = state
        self._planner = planner
        self._mode = state.request.jump_forward

    def jump(self) -> bool:
        """Commits what the grammar forces now. Those tokens get their KV with the next pass."""
        state = self._state
        if problem := self._grammar.error:
            raise RequestError(problem.code, problem.detail, state.request.constraint_field)
        if self._mode == "off":
            return False
        plan = self._planner.plan(self._grammar, self._recent, state.num_remaining)
        if plan.skip:
            state.stats.skip({plan.skip: 1})
        state.commit(plan.tokens, "forced")
        return bool(plan.tokens)

    def graft(self, draft: TokenTree, limits: TreeLimits) -> TokenTree:
        tree, skips = graft(draft, self._grammar, self._recent, self._planner, limits, self._mode)
        self._state.stats.skip(skips)
        return tree

    def respell(self, bonus: int) -> bool:
        """Commits other tokens in place of the bonus, which has neither KV nor an event yet."""
        state = self._state
        if self._mode != "respell" or state.finish_reason or bonus in state.sampling.end_tokens:
            return False
        tokens = self._planner.respell(self._grammar, self._recent, bonus, state.num_remaining)
        state.stats.rolled_back_tokens += bool(tokens)
        state.commit(tokens, "forced")
        return bool(tokens)

    @property
    def _grammar(self) -> GrammarState:
        assert self._state.grammar
        return self._state.grammar

    @property
    def _recent(self) -> list[int]:
        """The last tokens of the output. The tokenizer could not re-encode a template's markup."""
        state = self._state
        return state.tokens[max(state.num_prompt_tokens, len(state.tokens) - _RECENT_TOKENS) :]
