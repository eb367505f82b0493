"""Where the turns are in a rendered chat, under a template that does not mark them.

Rendering each start of the chat would take quadratic time, and fails where a template rewrites
earlier turns, as Qwen3's does with their reasoning. So the chat is rendered once more, with the
contents of the others' messages fenced in. An answer lies in the gap between two fences, and short
trial chats show what the template puts there before it, and which token ends it.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import NamedTuple

from czero._prepare._report import RefusalError
from czero._prepare._template import Message, Span, Template

# Characters for private use, which no template treats specially.
_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"
_FENCED = re.compile(f"{_OPEN}([0-9]+){_OPEN}(.*?){_CLOSE}", re.DOTALL)
_QUESTION, _ANSWER, _NEXT, _FUNCTION = "Qzq", "Azq", "Nzq", "Fzq"
_CALL_ID = "call12345"  # Mistral's templates want nine characters.


class _Ending(NamedTuple):
    marker: str  # What ends the turn, and is learnt.
    rest: str  # What follows, up to the next message's content.


def _fence_text(text: str, index: int) -> str:
    """The fences go inside any white space, which the template may trim."""
    core = text.strip()
    start = len(text) - len(text.lstrip())
    return f"{text[:start]}{_OPEN}{index}{_OPEN}{core}{_CLOSE}{text[start + len(core) :]}"


def _fence(message: Message, index: int) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": _fence_text(content, index)}
    if isinstance(content, list):
        parts = [{**part, "text": _fence_text(part["text"], index)} for part in content]
        return {**message, "content": parts}
    return message


def _trial(role: str, text: str, in_parts: bool, *, calls: bool = False) -> Message:
    def content(text: str) -> str | list[dict[str, str]]:
        return [{"type": "text", "text": text}] if in_parts else text

    if calls:
        call = {"type": "function", "id": _CALL_ID}
        function = {"name": _FUNCTION, "arguments": {"x": text}}
        return {
            "role": role,
            "content": content(""),
            "tool_calls": [{**call, "function": function}],
        }
    if role in ("user", "assistant", "system"):
        return {"role": role, "content": content(text)}
    return {"role": role, "content": content(text), "name": _FUNCTION, "tool_call_id": _CALL_ID}


class Markers:
    """The tokenizer's added tokens, one of which ends a turn."""

    def __init__(self, tokens: Iterable[str], end_token: str | None) -> None:
        longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.end_token = end_token

    def end_of_next(self, text: str, at: int) -> int:
        """Moves past a marker, if one comes next."""
        found = self.pattern.match(text, _skip_blanks(text, at))
        return found.end() if found else at

    def count_common(self, first: str, second: str) -> int:
        """The length of their common start, which ends within no marker of `first`."""
        n_common = len(commonprefix([first, second]))  # noqa: RUF071
        for found in self.pattern.finditer(first):
            if found.start() < n_common < found.end():
                return found.start()
        return n_common

    def split_ending(self, alone: str, followed: str, after_question: str) -> _Ending:
        """Takes what follows an answer as the last message, and what does before another. The
        first marker of `after_question` ends it at the latest."""
        closers = [self.end_token, *self.pattern.findall(after_question)[:1]]
        common = followed[: self.count_common(followed, alone)].rstrip()
        for found in self.pattern.finditer(followed):
            if found[0] in closers or found.end() >= len(common):
                return _Ending(found[0], followed[found.end() :])
        return _Ending(common, followed[len(common) :])


class TurnFinder:
    """For one template, whose trial chats it renders once each."""

    def __init__(self, template: Template, markers: Markers, in_parts: bool) -> None:
        self._template = template
        self._markers = markers
        self._in_parts = in_parts
        self._leads: dict[str, str] = {}
        self._endings: dict[tuple[bool, str | None], _Ending] = {}

    def _after(self, anchor: str, messages: list[Message], *, prompts: bool = False) -> str:
        return self._template.render(messages, prompts=prompts).rpartition(anchor)[2]

    def _exchange(self, calls: bool) -> list[Message]:
        return [
            _trial("user", _QUESTION, self._in_parts),
            _trial("assistant", _ANSWER, self._in_parts, calls=calls),
        ]

    def _lead(self, role: str) -> str:
        """What lies between a content of `role` and the point at which the model takes over."""
        if role not in self._leads:
            before = [] if role in ("user", "system") else self._exchange(calls=True)
            chat = [*before, _trial(role, _NEXT, self._in_parts)]
            lead = self._after(_NEXT, chat, prompts=True)
            if lead == self._after(_NEXT, chat):  # The template knows no generation prompt.
                answer = _trial("assistant", _ANSWER, self._in_parts)
                lead = self._after(_NEXT, [*chat, answer]).partition(_ANSWER)[0]
            self._leads[role] = lead
        return self._leads[role]

    def _ending(self, calls: bool, next_role: str | None) -> _Ending:
        if (calls, next_role) not in self._endings:
            chat = self._exchange(calls)
            alone = followed = self._after(_ANSWER, chat)
            if next_role:
                chat.append(_trial(next_role, _NEXT, self._in_parts))
                followed = self._after(_ANSWER, chat).partition(_NEXT)[0]
            # Some templates always end with a generation prompt, which is no part of the answer.
            after_question = self._after(_QUESTION, chat[:1])
            if after_question != self._after(_QUESTION, chat[:1], prompts=True):
                after_question = ""
            ending = self._markers.split_ending(alone, followed, after_question)
            self._endings[calls, next_role] = ending
        return self._endings[calls, next_role]

    def _find_contents(self, messages: list[Message], text: str) -> dict[int, Span]:
        """By the index of their message. Empty if the fences change what the template writes."""
        fenced = [m if m["role"] == "assistant" else _fence(m, i) for i, m in enumerate(messages)]
        pieces = _FENCED.split(self._template.render(fenced))
        if "".join(piece for i, piece in enumerate(pieces) if i % 3 != 1) != text:
            return {}
        contents: dict[int, Span] = {}
        at = len(pieces[0])
        for index, content, gap in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            start = contents.get(int(index), (at, at))[0]
            contents[int(index)] = (start, at + len(content))
            at += len(content) + len(gap)
        return contents

    def _skip_lead(self, text: str, at: int, lead: str) -> int:
        """A generation prompt may go further than a finished turn does, into its reasoning."""
        at = _skip_blanks(text, at)
        lead = lead.lstrip()
        return at + self._markers.count_common(lead, text[at : at + len(lead)])

    def _find_end(self, text: str, gap: Span, calls: bool, next_role: str | None) -> int | None:
        marker, rest = self._ending(calls, next_role)
        start, end = gap
        if not marker:
            body = text[start:end].rstrip().removesuffix(rest.strip()).rstrip()
            return start + len(body)
        for _ in range(rest.count(marker) + 1):
            end = text.rfind(marker, start, end)
            if end < 0:
                return None
        return end + len(marker)

    def _between_contents(
        self, messages: list[Message], text: str, contents: dict[int, Span], index: int
    ) -> Span | None:
        is_last = index + 1 == len(messages)
        if index - 1 not in contents or not (is_last or index + 1 in contents):
            return None
        before = messages[index - 1]
        lead = self._lead(before["role"]).replace(_FUNCTION, str(before.get("name", "")))
        lead = lead.replace(_CALL_ID, str(before.get("tool_call_id", "")))
        start = self._skip_lead(text, contents[index - 1][1], lead)
        gap = (start, len(text) if is_last else contents[index + 1][0])
        calls = bool(messages[index].get("tool_calls"))
        end = self._find_end(text, gap, calls, None if is_last else messages[index + 1]["role"])
        return None if end is None or end < start else (start, end)

    def _find_start(
        self, messages: list[Message], text: str, index: int, previous: Span | None
    ) -> int | None:
        if index == 0:
            header = self._lead("user").split(self._ending(False, "user").marker or None, 1)[-1]
            at = text.find(header.strip())
            return None if at < 0 else self._skip_lead(text, at, header)
        if previous:
            return self._skip_lead(text, previous[1], self._ending(False, "assistant").rest)
        prompt = self._template.render(messages[:index], prompts=True)
        start = self._skip_lead(text, 0, prompt)
        return start if len(prompt) - start <= len(self._lead("user")) else None

    def _by_prefixes(
        self, messages: list[Message], text: str, index: int, previous: Span | None
    ) -> Span | None:
        """For an answer without fences on both sides. `previous` is one that it follows at once."""
        start = self._find_start(messages, text, index, previous)
        if start is None:
            return None
        calls = bool(messages[index].get("tool_calls"))
        so_far = self._template.render(messages[: index + 1])
        if text.startswith(so_far):
            end = self._find_end(text, (start, len(so_far)), calls, None)
            return None if end is None else (start, end)
        marker = self._ending(calls, "user").marker
        end = text.find(marker, start)
        is_own = marker and marker not in str(messages[index].get("content"))
        return (start, end + len(marker)) if is_own and end >= 0 else None

    def find(self, messages: list[Message], text: str, indices: list[int]) -> list[Span]:
        """Each of these turns, from after its header, up to and with the token that ends it."""
        contents = self._find_contents(messages, text)
        spans: dict[int, Span | None] = {
            index: (start, self._markers.end_of_next(text, end))
            for index, (start, end) in contents.items()
        }
        previous = None
        for index, message in enumerate(messages[: max(indices) + 1]):
            if message["role"] == "assistant":
                span = self._between_contents(messages, text, contents, index)
                previous = spans[index] = span or self._by_prefixes(messages, text, index, previous)
            else:
                previous = None
        if lost := [index for index in indices if not spans.get(index)]:
            raise RefusalError(
                f"cannot tell where the chat template puts message {lost[0]}; give "
                "--chat_template_path a template with {% generation %} marks"
            )
        return [span for index in indices if (span := spans[index])]


def _skip_blanks(text: str, at: int) -> int:
    while at < len(text) and text[at].isspace():
        at += 1
    return at
