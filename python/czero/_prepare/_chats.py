"""Chats as the ids that apply_chat_template() gives, and which of them are learnt."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from czero._prepare import _parts
from czero._prepare._report import RefusalError
from czero._prepare._template import Message, Span, Template
from czero._prepare._turns import Markers, TurnFinder

# While one piece is tokenized, on all cores, the next is rendered.
_PIECE_CHATS = 64
_MAX_FINDERS = 256
_NO_TOKEN = -1
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALLS_ARE_LOST = (
    "the chat has tool calls, which the chat template would leave out; give --chat_template_path "
    "one that writes them"
)


@dataclass
class Chat:
    """As train/data/chat_rows.c has read it from a row."""

    messages: list[Message]
    learnt: list[bool]  # For each message.
    # From this message on, all is learnt that is not in a message that is not. For 0, that
    # includes whatever the template starts with.
    whole_from: int | None = None
    tools: Any = None
    chat_template_kwargs: Any = None

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> "Chat":
        """From what train/data/chat_requests.c writes."""
        row = request.get("row", {})
        messages = [{"role": role, "content": content} for role, content, _ in request["turns"]]
        written = [item for column in request.get("columns", []) for item in row[column] or []]
        # A system message may have been put before those of the row's lists.
        for message, item in zip(reversed(messages), reversed(written), strict=False):
            if "value" not in item and not isinstance(item.get("content"), str):
                message["content"] = item.get("content")
            message.update({key: item[key] for key in item if key not in message})
        learnt = [is_learnt for _, _, is_learnt in request["turns"]]
        any_case = {name.lower(): value for name, value in row.items()} | row
        settings = (any_case.get("tools"), any_case.get("chat_template_kwargs"))
        return cls(messages, learnt, request.get("whole_from"), *settings)


class Row(NamedTuple):
    ids: Any  # Arrays, with an element for each token.
    is_learnt: Any
    stop_id: int  # The token that ends the last answer.


class _Rendered(NamedTuple):
    text: str
    spans: list[Span]
    stop_id: int


def _parse(value: Any, kind: type, what: str) -> Any:  # noqa: ANN401
    """OpenAI's format, and tables, hold these as strings of JSON. Templates want the values."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RefusalError(f"{what} is a string that is not JSON ({error}); mend it") from error
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise RefusalError(f"{what} is no {'list' if kind is list else 'object'}; give one")
    return value


def _read_call(call: Any) -> Any:  # noqa: ANN401
    call = _parse(call, dict, "a tool call")
    function = call.get("function", call)
    if isinstance(function, dict) and isinstance(function.get("arguments", ""), str | None):
        function["arguments"] = _parse(function.get("arguments") or {}, dict, '"arguments"')
    return call


def _read_message(message: Message) -> Message:
    message = {key: value for key, value in message.items() if value is not None}
    if calls := _parse(message.pop("tool_calls", None) or [], list, '"tool_calls"'):
        message["tool_calls"] = [_read_call(call) for call in calls]
    content = message.get("content")
    for part in content if isinstance(content, list) else []:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise RefusalError("a message has a part that is not text; czero trains on text alone")
    return message


def _check_roles(messages: list[Message], jinja: str, text: str) -> None:
    """Most templates pass over a role that they do not know, or write it whatever it is."""
    for message in messages:
        role, content = message["role"], message.get("content")
        if role in ("system", "user", "assistant") or f"'{role}'" in jinja or f'"{role}"' in jinja:
            continue
        if role != "tool":
            raise RefusalError(f'the chat template does not know the role "{role}"; rename it')
        if isinstance(content, str) and content.strip() not in text:
            raise RefusalError(_CALLS_ARE_LOST)


def _check_calls(messages: list[Message], learnt: list[bool], rendered: _Rendered) -> None:
    """The model would otherwise learn to answer with nothing."""
    for message, is_learnt in zip(messages, learnt, strict=True):
        for call in message.get("tool_calls", []) if is_learnt else []:
            function = call.get("function")
            name = str((function if isinstance(function, dict) else call).get("name", ""))
            if all(rendered.text.find(name, *span) < 0 for span in rendered.spans):
                raise RefusalError(_CALLS_ARE_LOST)


def _omissions(messages: list[Message], jinja: str, text: str) -> Iterator[str]:
    """Mistral's templates write a system message only in a chat that ends with a question."""
    for message in messages:
        content = message.get("content")
        if message["role"] == "system" and isinstance(content, str):
            longest_word = max(content.split(), key=len, default="")
            if longest_word not in text:
                yield "system messages"
        for key in _REASONING_KEYS:
            if message.get(key) and not re.search(rf"""[.'"]{key}\b""", jinja):
                yield f'"{key}"'


def _without(whole: Span, holes: list[Span]) -> list[Span]:
    edges = [whole[0], *(edge for hole in holes for edge in hole), whole[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _mask(encoding: Any, spans: list[Span]) -> Any:  # noqa: ANN401
    """As in transformers, a token counts if any of it lies in a span."""
    indices = range(len(encoding))
    place = encoding.token_to_chars
    mask = np.zeros(len(indices), bool)
    for start, end in spans:
        first = bisect_right(indices, start, key=lambda i: place(i)[1])
        mask[first : bisect_left(indices, end, key=lambda i: place(i)[0])] = True
    return mask


class ChatEncoder:
    def __init__(self, tokenizer: Any, jinja: str | None = None) -> None:  # noqa: ANN401
        """`jinja` replaces the tokenizer's template."""
        if not tokenizer.is_fast:
            raise RefusalError("the tokenizer gives no offsets; use one with a tokenizer.json")
        self._tokenizer = tokenizer
        self._jinja = jinja
        self._sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._added_ids: dict[str, int] = tokenizer.get_added_vocab()
        self._special_tokens = dict(tokenizer.special_tokens_map)
        self._markers = Markers(self._added_ids, tokenizer.eos_token)
        self._finders: dict[tuple[str, str, bool], TurnFinder] = {}
        self._needs_parts: dict[str, bool] = {}
        self.warnings: set[str] = set()  # Of the last call of encode().

    def _template_for(self, chat: Chat, messages: list[Message]) -> Template:
        tools = _parse(chat.tools or [], list, '"tools"')
        tools = [_parse(tool, dict, "a tool") for tool in tools] or None
        variables = _parse(chat.chat_template_kwargs or {}, dict, '"chat_template_kwargs"')
        jinja = self._tokenizer.get_chat_template(self._jinja, tools)
        if "tool_calls" not in jinja and any("tool_calls" in message for message in messages):
            raise RefusalError(_CALLS_ARE_LOST)
        if tools and "tools" not in jinja:
            self.warnings.add('the chat template leaves "tools" out, so the model never sees them')
        return Template(jinja, tools, self._special_tokens | variables)

    def _fit_contents(self, messages: list[Message], template: Template) -> list[Message]:
        if template.jinja not in self._needs_parts:
            self._needs_parts[template.jinja] = _parts.needs_parts(template)
        if self._needs_parts[template.jinja]:
            return _parts.split_strings(messages)
        return _parts.join_unwritten(messages, template)

    def _finder_for(self, template: Template, messages: list[Message]) -> TurnFinder:
        in_parts = isinstance(messages[0].get("content"), list)
        key = (template.jinja, repr((template.variables, bool(template.tools))), in_parts)
        if len(self._finders) > _MAX_FINDERS:
            self._finders.clear()
        if key not in self._finders:
            self._finders[key] = TurnFinder(template, self._markers, in_parts)
        return self._finders[key]

    def _end_turns(self, text: str, marks: list[Span]) -> list[Span]:
        """Some templates close their marks before the token that ends the turn."""
        ended = []
        for start, end in marks:
            is_open = text[start:end].strip() and not self._markers.pattern.search(text, start, end)
            ended.append((start, self._markers.end_of_next(text, end) if is_open else end))
        return ended

    def _stop_id(self, text: str, spans: list[Span]) -> int:
        answer = text[slice(*spans[-1])].rstrip() if spans else ""
        last = self._markers.pattern.findall(answer)[-1:]
        return self._added_ids[last[0]] if last and answer.endswith(last[0]) else _NO_TOKEN

    def _find_learnt(self, chat: Chat, messages: list[Message], template: Template) -> _Rendered:
        if template.has_marks:
            text, marks = template.render_marked(messages)
            marks = self._end_turns(text, marks)
        else:
            text, marks = template.render(messages), []
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        learnt = [i for i, is_learnt in enumerate(chat.learnt) if is_learnt]
        if marks and learnt == answers and chat.whole_from is None:
            return _Rendered(text, marks, self._stop_id(text, marks))

        def find(indices: list[int]) -> list[Span]:
            if not indices:
                return []
            if len(marks) == len(answers) and set(indices) <= set(answers):
                return [marks[answers.index(i)] for i in indices]
            return self._finder_for(template, messages).find(messages, text, indices)

        if chat.whole_from is not None:
            if chat.whole_from == len(messages):
                return _Rendered(text, [], _NO_TOKEN)
            start = find([chat.whole_from])[0][0] if chat.whole_from > 0 else 0
            holes = find([i for i in range(chat.whole_from, len(messages)) if not chat.learnt[i]])
            stop_id = self._stop_id(text, find(answers[-1:]))
            return _Rendered(text, _without((start, len(text)), holes), stop_id)
        spans = find(learnt)
        last_answer = [span for i, span in zip(learnt, spans, strict=True) if i in answers][-1:]
        return _Rendered(text, spans, self._stop_id(text, last_answer))

    def _check_sanitized(self, messages: list[Message], template: Template, text: str) -> None:
        ids = self._tokenizer.apply_chat_template(
            messages,
            tools=template.tools,
            chat_template=template.jinja,
            return_dict=False,
            **template.variables,
        )
        if ids != self._tokenizer.encode(text, add_special_tokens=False):
            raise RefusalError(
                "a message spells out a special token, and under the tokenizer's "
                "sanitize_control_tokens its turns cannot be told; remove the row"
            )

    def _render(self, chat: Chat) -> _Rendered:
        messages = [_read_message(message) for message in chat.messages]
        if not messages:
            raise RefusalError("the chat has no messages; remove the row")
        template = self._template_for(chat, messages)
        messages = self._fit_contents(messages, template)
        try:
            rendered = self._find_learnt(chat, messages, template)
        except RefusalError:
            raise
        except Exception as error:  # A template can raise anything.
            if any("content" not in message for message in messages):
                chat.messages = [{"content": "", **message} for message in messages]
                return self._render(chat)
            raise RefusalError(
                f'the chat template fails with "{error}"; mend the row, or give another template '
                "as --chat_template_path"
            ) from error
        _check_roles(messages, template.jinja, rendered.text)
        _check_calls(messages, chat.learnt, rendered)
        for omitted in _omissions(messages, template.jinja, rendered.text):
            self.warnings.add(f"the chat template leaves out {omitted}, which the chats have")
        if self._sanitizes:
            self._check_sanitized(messages, template, rendered.text)
        if rendered.spans and rendered.stop_id == _NO_TOKEN:
            self.warnings.add(
                "the chat template ends some answers with no special token of the tokenizer, so "
                "the model may not learn to stop"
            )
        return rendered

    def _render_each(self, chats: list[Chat]) -> Iterator[list[_Rendered]]:
        for start in range(0, len(chats), _PIECE_CHATS):
            piece = []
            for index, chat in enumerate(chats[start : start + _PIECE_CHATS], start):
                try:
                    piece.append(self._render(chat))
                except RefusalError as refusal:
                    refusal.row = index
                    raise
            yield piece

    def _tokenize(self, piece: list[_Rendered]) -> list[Row]:
        batch = self._tokenizer(
            [rendered.text for rendered in piece],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return [
            Row(np.array(ids, np.int32), _mask(encoding, rendered.spans), rendered.stop_id)
            for rendered, ids, encoding in zip(
                piece, batch["input_ids"], batch.encodings, strict=True
            )
        ]

    def encode(self, chats: list[Chat]) -> list[Row]:
        self.warnings.clear()
        # Checking for control tokens changes the tokenizer's settings, so nothing may overlap it.
        pieces = list(self._render_each(chats)) if self._sanitizes else self._render_each(chats)
        with ThreadPoolExecutor(1) as pool:
            return [row for rows in pool.map(self._tokenize, pieces) for row in rows]
