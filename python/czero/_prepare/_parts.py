"""A message's text as a string or as a list of parts, whichever its template can write.

Given the other form, many templates write nothing, or the list as Python spells it.
"""

import re

from czero._prepare._template import Message, Template

_TRIAL = "Pzq"


def _with_part(message: Message, text: str) -> Message:
    return {**message, "content": [{"type": "text", "text": text}]}


def _joined(message: Message) -> Message:
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def _try(template: Template, messages: list[Message]) -> str:
    try:
        return template.render(messages)
    except Exception:  # A template can raise anything.
        return ""


def needs_parts(template: Template) -> bool:
    """Whether it writes a question only if that is a list of parts."""
    question = {"role": "user", "content": _TRIAL}
    if _TRIAL in _try(template, [question]):
        return False
    return _TRIAL in _try(template, [_with_part(question, _TRIAL)])


def split_strings(messages: list[Message]) -> list[Message]:
    return [
        _with_part(message, text) if isinstance(text := message.get("content"), str) else message
        for message in messages
    ]


def join_unwritten(messages: list[Message], template: Template) -> list[Message]:
    """Makes a string of each list of parts whose text the template would not write as it is."""
    in_parts = {i for i, message in enumerate(messages) if isinstance(message.get("content"), list)}
    if not in_parts:
        return messages
    trial = [
        _with_part(message, f"{_TRIAL}{i}{_TRIAL}") if i in in_parts else message
        for i, message in enumerate(messages)
    ]
    written = re.findall(rf"""(?<!text['"]: ['"]){_TRIAL}(\d+){_TRIAL}""", _try(template, trial))
    unwritten = in_parts - set(map(int, written))
    return [_joined(message) if i in unwritten else message for i, message in enumerate(messages)]
