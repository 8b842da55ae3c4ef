"""The chats that a client is likely to send after one, which show where later prompts will part from its prompt."""

from collections.abc import Iterator

from orbitquant.runtime.support.options import Messages

_OTHER_WORDS = "\ufdd1"  # One of Unicode's noncharacters, with which no real message begins.
_OTHER_SYSTEM = {"role": "system", "content": _OTHER_WORDS}
_OTHER_QUESTION = {"role": "user", "content": _OTHER_WORDS}
_OTHER_ANSWER = {"role": "assistant", "content": _OTHER_WORDS}


def later_chats(messages: Messages) -> Iterator[Messages]:
    """Chats that begin as this one does, each up to a place where a client is likely to go on otherwise."""
    roles = [message["role"] for message in messages]
    if roles[0] in ("system", "developer"):
        # A system prompt may name the day or the folder, and many templates list the tools before it.
        yield [_OTHER_SYSTEM, _OTHER_QUESTION]
    for index in _replaceable_questions(roles):
        yield [*messages[:index], _OTHER_QUESTION]
    # Once a user speaks again, many templates drop the thinking of all the replies since the user's last words.
    yield [*messages, _OTHER_ANSWER, _OTHER_QUESTION]


def _replaceable_questions(roles: list[str]) -> set[int]:
    """The indices of the user's messages that a new conversation, or an edit of the last one, would replace."""
    first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
    opening = [index for index in range(first_reply) if roles[index] == "user"]
    # Some agents describe the environment in a user's message of its own, before the task.
    indices = {*opening[:1], *opening[-1:]}
    if roles[-1] == "user":
        indices.add(len(roles) - 1)
    return indices
