"""Writes made-up chats with tool calls as Parquet: python tool_calls.py FILE [ROWS]."""

import json
import random
import sys
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

CITIES = ["Oslo", "Lima", "Cairo", "Kyoto", "Perth", "Quito", "Porto", "Dakar", "Hanoi", "Boston"]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"city": "string"}}},
    {"type": "function", "function": {"name": "multiply", "parameters": {"a": "int", "b": "int"}}},
]


def make_chat(draw: random.Random) -> dict[str, Any]:
    function: dict[str, Any]
    if draw.random() < 0.5:
        city, result = draw.choice(CITIES), draw.randint(-5, 35)
        question = draw.choice([f"How warm is it in {city}?", f"What's the weather in {city}?"])
        function = {"name": "weather", "arguments": {"city": city}}
        answer = f"It is {result} degrees in {city}."
    else:
        a, b = draw.randint(11, 99), draw.randint(11, 99)
        question = draw.choice([f"What is {a} times {b}?", f"Multiply {a} by {b}."])
        function, result = {"name": "multiply", "arguments": {"a": a, "b": b}}, a * b
        answer = f"{a} times {b} is {result}."
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages, "tools": json.dumps(TOOLS)}


if __name__ == "__main__":
    seeded = random.Random(0)
    chats = [make_chat(seeded) for _ in range(int(sys.argv[2]) if sys.argv[2:] else 200)]
    pq.write_table(pa.Table.from_pylist(chats), sys.argv[1])
