"""Puts a target's chat markup into the drafter's own, which is what that was trained on."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from specfleet_common.model.card import ModelCard
from specfleet_workers.translation.vocabulary import Tokens, Vocabulary

_CONTENT = "QzContentzQ"
# What templates write around the contents of these chats is compared.
_CHATS = (("user", "assistant", "user"), ("system", "user"))


class Markup:
    """The drafter's tokens for a target's markup tokens, and for the joints between its turns."""

    def __init__(
        self,
        drafter_card: ModelCard,
        drafter: Vocabulary,
        target_card: ModelCard,
        target: Vocabulary,
    ) -> None:
        ours, theirs = _joints_of(drafter_card), _joints_of(target_card)
        pairs = [(theirs[place], ours[place]) for place in ours if place in theirs]
        by_name = {name: token for token, name in drafter.names.items()}
        twins = {token: by_name[name] for token, name in target.names.items() if name in by_name}
        self._joints: defaultdict[int, list[tuple[Tokens, Tokens]]] = defaultdict(list)
        # Under one kind of markup, as with two ChatML models, the target's own words are better.
        if any(t in target.names and t not in twins for joint, _ in pairs for t in joint[:1]):
            for joint, replacement in sorted(pairs, key=lambda pair: -len(pair[0])):
                if joint and joint[0] in target.names:
                    self._joints[joint[0]].append((joint, replacement))

        our_end = _end_of_turn(drafter_card, ours)
        their_end = _end_of_turn(target_card, theirs)
        our_start, their_start = _start_of(drafter_card), _start_of(target_card)
        self.start = () if their_start else our_start  # what every context begins with
        added = target_card.tokenizer.added_tokens_decoder
        self.to_drafter: dict[int, Tokens] = {
            token: () if added[token].special else drafter.encode(name.encode())
            for token, name in target.names.items()
        }
        self.to_drafter |= dict.fromkeys(their_start, our_start)
        self.to_drafter |= dict.fromkeys(target_card.eos_tokens, our_end)
        self.to_drafter |= {token: (twin,) for token, twin in twins.items()}
        self.to_target = {token: end for token in drafter_card.eos_tokens for end in their_end}
        self.to_target |= {twin: token for token, twin in twins.items()}

    def translate(self, tokens: Sequence[int], start: int) -> tuple[Tokens, int]:
        """Translates the markup that begins at `start`, and says how many tokens it takes."""
        for joint, replacement in self._joints.get(tokens[start], ()):
            if tuple(tokens[start : start + len(joint)]) == joint:
                return replacement, len(joint)
        return self.to_drafter[tokens[start]], 1


def _joints_of(card: ModelCard) -> dict[tuple[str, str], Tokens]:
    """Gives what its template writes before each turn's content, by the roles on either side."""
    joints: dict[tuple[str, str], Tokens] = {}
    for roles in _CHATS:
        with suppress(Exception):  # it may have no template, or one that refuses a system turn
            chat = [{"role": role, "content": _CONTENT} for role in roles]
            text = card.tokenizer.apply_chat_template(chat, tokenize=False)
            *parts, _ = re.split(_CONTENT, text)
            places = list(zip(zip(("", *roles), roles, strict=False), parts, strict=True))
            for place, part in places:
                tokens = tuple(card.tokenizer.encode(part, add_special_tokens=False))
                if max(tokens, default=0) < card.vocab_size:
                    joints[place] = tokens
    return joints


def _end_of_turn(card: ModelCard, joints: dict[tuple[str, str], Tokens]) -> Tokens:
    candidates = (*joints.get(("assistant", "user"), ()), card.tokenizer.eos_token_id)
    return (*(token for token in candidates if token in card.eos_tokens), *card.eos_tokens)[:1]


def _start_of(card: ModelCard) -> Tokens:
    """Gives its first token, if its tokenizer puts one before every text."""
    first = card.tokenizer.bos_token_id
    return (first,) if first in card.tokenizer.encode("a")[:1] else ()
