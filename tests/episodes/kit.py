"""Tools and environments for the tests. This file is imported by the processes that run them."""

import asyncio
import enum
import os
import random
import re
import time
import uuid

# Calls as Mistral 7B v0.3, Nemo and Ministral 8B write them. TRL has none of their templates.
MISTRAL_TEMPLATE = """{% macro checked(id) %}
{{ id if id is defined and id | length == 9 else raise_exception('9!') }}{% endmacro %}
{{- bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages %}
{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% elif m.role == 'tool' -%}
[TOOL_RESULTS] {"content": {{ m.content }}, "call_id": "{{ checked(m.tool_call_id) }}"}[/TOOL_RESULTS]
{%- elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls -%}
{{ dict(c.function, id=checked(c.id)) | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]{{ eos_token }}
{%- else %} {{ m.content }}{{ eos_token }}{% endif %}
{% endfor %}"""


def add(a: int, b: int = 0) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What.
    """
    return text


async def roll() -> int:
    """Rolls."""
    await asyncio.sleep(int.from_bytes(os.urandom(1)) / 50_000)  # so that calls end in any order
    return random.randrange(100)


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


def measure(sizes: list[float], unit: Unit, note: str | None = None) -> str:
    """Measures things.

    Args:
        sizes: How long they are.
        unit: In what.
        note: Anything else.

    Returns:
        The total.
    """
    return f"{sum(sizes)} {unit.name}"


def fail(how: str) -> str:
    """Fails.

    Args:
        how: In which way.
    """
    ways = {
        "raise": lambda: 1 / 0,
        "exit": exit,
        "sleep": lambda: time.sleep(600),
        "spin": lambda: re.match(r"(a+)+$", "a" * 99 + "b"),
        "crash": lambda: os._exit(3),
        "flood": lambda: "x" * 5000,
        "surrogate": lambda: "a\udc80",
    }
    return ways[how]()


class Counter:
    def reset(self, start=0):
        # A module isn't plain data.
        self.total, self.target, self.clock = start, random.randrange(10, 100), time
        return f" Reach {self.target}."

    def add(self, a: int) -> int:
        """Adds.

        Args:
            a: One.
        """
        self.total += a
        return self.total

    def jam(self) -> None:
        """Jams."""
        self.total = -1000
        os._exit(1)

    async def get_reward(self):
        return self.total / self.target


class Fickle(Counter):
    def reset(self, **_):
        super().reset()
        return f" Ticket {uuid.uuid4()}."


class Quiz:
    def reset(self, **_):
        self.heard = []

    def get_reply(self, text):
        self.heard.append(text)
        return None if text == "7" else "Higher."


def calls(completions, **_):
    return [sum(len(m["content"]) for m in messages if m["role"] == "tool") % 5 for messages in completions]


def undocumented(a: int): ...


def run(code: str, api_key: str = "") -> str:
    from tests.rewards import kit

    return eval(code, {**vars(kit), "api_key": api_key})
