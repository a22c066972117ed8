"""Short ways to write conversations, and to read what is learnt of them."""

from syncline.data.offline_examples import Demonstrations
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from tests import templates

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def user(content):
    return say("user", content)


def answer(content, **fields):
    return say("assistant", content, **fields)


def call(value, **fields):
    return {"type": "function", "function": {"name": "look", "arguments": {"x": value}}, **fields}


def read(name, *rows, reader=Demonstrations, kind="bytes", max_length=10**6, tokenizer=None):
    tokenizer, rows = tokenizer or templates.tokenizer(name, kind), load_rows(list(rows), {}, "dataset")
    if reader is Prompts:
        return Prompts(rows, tokenizer, max_length, 4)
    return reader(rows, tokenizer, max_length, templates.end_token_ids(name, kind), len(tokenizer))


def ids_of(example):
    return example.prompt_ids + example.completion_ids


def learnt(data, row=0):
    return [data.tokenizer.decode(example.scored_ids) for example in data[row].sequences]


def seen(data, row=0):
    return [data.tokenizer.decode(ids_of(example)) for example in data[row].sequences]
