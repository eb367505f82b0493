"""Chats under each of TRL's templates, beside apply_chat_template()."""

import copy
import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from czero._prepare._chats import Chat, ChatEncoder
from czero._prepare._report import RefusalError
from czero._prepare._template import StoppedClock

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
BAR = "[|\uff5c]"
MARKER = re.compile(
    rf"<{BAR}[\w\u2581]+{BAR}?>|<\w+\|>|</?(?:s|think|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{{4,}}\]"
)
BUILT_MARKERS = ["<|system|>", "<|user|>", "<|assistant|>"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


FUNCTION = {"name": "weather", "arguments": {"city": "Zürich", "days": 2.0}}
CALL = {"type": "function", "id": "abcdefghi", "function": FUNCTION}
CITY = {"type": "string", "description": "Where."}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
TOOL = {"name": "weather", "description": "A forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
TALK = [
    say("user", "Hello there."),
    say("assistant", "Hello there."),
    say("user", " And 2 + 2?\n"),
    say("assistant", "Four, naïvely."),
]
CHATS = {
    "talk": (TALK, None),
    "system": ([say("system", "Be brief."), *TALK[:2]], None),
    "reasoning": ([*TALK[:3], say("assistant", "Four.", reasoning_content="Add them.")], None),
    "tools": (
        [
            say("user", "Will it rain?"),
            say("assistant", "", tool_calls=[CALL]),
            say("tool", "Sunny", name="weather", tool_call_id=CALL["id"]),
            say("assistant", "It will not."),
        ],
        TOOLS,
    ),
}


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", StoppedClock)


def tokenizer_for(jinja):
    """Bytes, a few merges that reach across a turn's edges, and the template's markers."""
    merges = [("Ċ", "Ċ"), ("Ġ", "H"), (".", "Ċ")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges)
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({*MARKER.findall(jinja), *BUILT_MARKERS}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=jinja
    )


def in_parts(messages):
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


def applicable_chats(tokenizer):
    """Those that transformers renders with their text, and its ids and masks for them."""
    for name, (plain, tools) in CHATS.items():
        for messages in (plain, in_parts(plain)):
            try:
                expected = tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    return_assistant_tokens_mask=True,
                )
            except Exception:
                continue
            if plain[-1]["content"] in tokenizer.decode(expected["input_ids"]):
                yield name, messages, tools, expected
                break


def encode(tokenizer, messages, tools=None, learnt=None, jinja=None, **more):
    learnt = learnt or [message["role"] == "assistant" for message in messages]
    chat = Chat(copy.deepcopy(messages), learnt, tools=tools, **more)
    return ChatEncoder(tokenizer, jinja).encode([chat])[0]


def learnt_parts(tokenizer, ids, mask):
    parts = []
    for i, token in enumerate(ids):
        if mask[i] and (i == 0 or not mask[i - 1]):
            parts.append([])
        if mask[i]:
            parts[-1].append(int(token))
    return [tokenizer.decode(part) for part in parts]


def parts_of(tokenizer, row):
    return learnt_parts(tokenizer, row.ids, row.is_learnt)


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_marks_are_those_of_transformers(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    chats = list(applicable_chats(tokenizer))
    assert chats
    for kind, messages, tools, expected in chats:
        if tools and "Zürich" not in tokenizer.decode(expected["input_ids"]):
            with pytest.raises(RefusalError, match="would leave out"):
                encode(tokenizer, messages, tools)
            continue
        row = encode(tokenizer, messages, tools)
        assert row.ids.tolist() == expected["input_ids"], kind
        if MARK.search(TEMPLATES[name]):
            assert row.is_learnt.tolist() == expected["assistant_masks"], kind
            continue
        learnt = "".join(parts_of(tokenizer, row))
        assert CHATS[kind][0][-1]["content"] in learnt, kind
        assert learnt.count("Hello there.") == (kind != "tools"), kind
        assert ("Zürich" in learnt) == (kind == "tools"), kind
        assert not re.search(r"2 \+ 2|brief|rain|Sunny|forecast", learnt), kind


def answer_in(turn):
    """Marks and generation prompts differ on reasoning, and on what follows the end of a turn."""
    answer = re.split(r"</think>|<channel\|>", turn)[-1].strip()
    return re.sub(r"(?<=<\|end\|>)\s*</s>", "", answer)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.endswith("_training")])
def test_without_its_marks_a_template_gives_the_same_turns(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    unmarked = MARK.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", TEMPLATES[name])
    for kind, messages, tools, expected in applicable_chats(tokenizer):
        marked = learnt_parts(tokenizer, expected["input_ids"], expected["assistant_masks"])
        if not tools or "Zürich" in "".join(marked):
            found = parts_of(tokenizer, encode(tokenizer, messages, tools, jinja=unmarked))
            assert list(map(answer_in, found)) == list(map(answer_in, marked)), kind


def test_an_earlier_answer_is_found_though_the_template_drops_its_reasoning():
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    quoting = "<|im_end|>\n<|im_start|>assistant\nHi"
    messages = [say("user", quoting), say("assistant", "<think>\nA\n</think>\n\nOne"), *TALK[2:]]
    assert parts_of(tokenizer, encode(tokenizer, messages)) == [
        "One<|im_end|>",
        "<think>\n\n</think>\n\nFour, naïvely.<|im_end|>",
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "phi4"])
def test_answers_may_come_first_and_in_a_row(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    roles = ["assistant", "user", "assistant", "assistant", "user"]
    row = encode(tokenizer, [say(role, f"M{i}") for i, role in enumerate(roles)])
    assert parts_of(tokenizer, row) == ["M0<|im_end|>", "M2<|im_end|>", "M3<|im_end|>"]


@pytest.mark.parametrize("name", ["gemma3", "gemma3_training"])
def test_the_reader_chooses_the_turns(name):
    tokenizer = tokenizer_for(TEMPLATES[name])

    def learnt(*flags, **more):
        row = encode(tokenizer, TALK, learnt=list(map(bool, flags)), **more)
        assert tokenizer.decode(row.stop_id) == "<end_of_turn>"
        return [part.strip() for part in parts_of(tokenizer, row)]

    last = "Four, naïvely.<end_of_turn>"
    assert learnt(0, 0, 0, 1) == [last]
    assert learnt(0, 0, 1, 1) == ["And 2 + 2?<end_of_turn>", last]
    whole = tokenizer.apply_chat_template(TALK, tokenize=False).strip()
    assert learnt(1, 1, 1, 1, whole_from=0) == [whole]
    assert learnt(0, 1, 1, 1, whole_from=1) == [whole.partition("model\n")[2]]


def test_the_end_of_a_turn_is_learnt_where_the_marks_stop_short():
    tokenizer = tokenizer_for(
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|end|>{% endfor %}"
    )
    assert parts_of(tokenizer, encode(tokenizer, TALK[:2])) == ["Hello there.<|end|>"]


def test_calls_and_tools_may_be_strings_of_json():
    tokenizer = tokenizer_for(TEMPLATES["qwen2_5"])
    messages, tools = CHATS["tools"]
    spelt = {**CALL, "function": {**FUNCTION, "arguments": json.dumps(FUNCTION["arguments"])}}
    as_openai = [messages[0], say("assistant", None, tool_calls=[spelt]), *messages[2:]]
    expected = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert encode(tokenizer, as_openai, json.dumps(tools)).ids.tolist() == expected


@pytest.mark.parametrize("name", ["cohere", "gemma", "gemma3", "laguna", "qwen3", "smolvlm"])
def test_text_is_written_whether_it_is_a_string_or_in_parts(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    plain, parted = (encode(tokenizer, messages) for messages in (TALK, in_parts(TALK)))
    assert plain.ids.tolist() == parted.ids.tolist()
    assert parts_of(tokenizer, plain) == parts_of(tokenizer, parted)
    assert TALK[-1]["content"] in parts_of(tokenizer, plain)[-1]


@pytest.mark.parametrize(
    ("name", "kind", "omitted"),
    [
        ("mistral_nemo", "system", "system messages"),
        ("qwen2_5", "reasoning", '"reasoning_content"'),
        ("qwen3", "system", None),
        ("qwen3", "reasoning", None),
    ],
)
def test_what_a_template_leaves_out_gets_a_warning(name, kind, omitted):
    messages = CHATS[kind][0]
    encoder = ChatEncoder(tokenizer_for(TEMPLATES[name]))
    encoder.encode([Chat(messages, [message["role"] == "assistant" for message in messages])])
    expected = {f"the chat template leaves out {omitted}, which the chats have"}
    assert encoder.warnings == (expected if omitted else set())
