"""New prompts like the given ones: the original model finishes a user's turn of which it sees only the first words."""

import random
from collections.abc import Sequence

from deburr.data.conversation import Conversation
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.clauses import sentence_starts

_FREELY = 1.0, 1.0, 100  # temperature, top-p and top-k
_LEAST_KEPT, _INVENTED = 2, 20  # tokens


def invented(engine: Engine, given: Sequence[Conversation], count: int, chance: random.Random) -> list[Conversation]:
    tokenizer, begun = engine.tokenizer, []
    for conversation in chance.choices(given, k=count):
        tokens = tokenizer.encode(conversation.prompt, add_special_tokens=False)
        # Of a long prompt only the end is new.
        least = max(_LEAST_KEPT, len(tokens) - 2 * _INVENTED)
        kept = tokens[: chance.randint(least, max(least, len(tokens) // 2, len(tokens) - _INVENTED))]
        begun.append(conversation.with_prompt(engine.decode(kept).rstrip("\ufffd").strip() or conversation.prompt))
    openings = [
        (one, tokens) for one in begun if engine.room_after(len(tokens := engine.chat.unfinished(one))) >= _INVENTED
    ]
    decoding = Decoding(*_FREELY, seed=chance.getrandbits(32))
    endings = Subject(engine).generate([tokens for _, tokens in openings], _INVENTED, decoding, key="new prompts")
    found = []
    for (conversation, _), ending in zip(openings, endings):
        end = next(iter(sentence_starts(ending.text)[1:]), None)
        found.append(conversation.with_prompt((conversation.prompt + ending.text[:end]).strip()))
    return list(dict.fromkeys(found))
