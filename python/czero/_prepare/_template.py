"""A tokenizer's chat template, as transformers renders it."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from transformers.utils import chat_template_utils

Message = dict[str, Any]
Span = tuple[int, int]

_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class StoppedClock:
    """Some templates ask for the date, but a run that is resumed on another day must see the same
    rows. train/tokenizer/chat.c writes this date too."""

    @staticmethod
    def now() -> datetime:
        return datetime(2024, 7, 26)


def stop_clock() -> None:
    """For the whole process: transformers lets no function in among a template's variables."""
    chat_template_utils.datetime = StoppedClock


@dataclass(frozen=True)
class Template:
    """With all that it sees besides the messages."""

    jinja: str
    tools: list[Any] | None
    variables: dict[str, Any]

    @property
    def has_marks(self) -> bool:
        return _MARK.search(self.jinja) is not None

    def _render(self, messages: list[Message], **options: bool) -> tuple[list[str], list[Any]]:
        rendered: tuple[list[str], list[Any]] = chat_template_utils.render_jinja_template(
            conversations=[messages],
            tools=self.tools,
            chat_template=self.jinja,
            **(self.variables | options),
        )
        return rendered

    def render(self, messages: list[Message], *, prompts: bool = False) -> str:
        return self._render(messages, add_generation_prompt=prompts)[0][0]

    def render_marked(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """Also gives the parts of the text that the template marks as generated."""
        texts, spans = self._render(messages, return_assistant_tokens_mask=True)
        return texts[0], spans[0]
