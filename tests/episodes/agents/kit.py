"""Agents for the tests. This file is imported by the processes that run them."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OPENER = urllib.request.build_opener()  # which reads the proxies now


def user(text):
    return {"role": "user", "content": text}


def post(base_url, api_key, messages, **fields):
    body = json.dumps({"model": "any", "messages": messages, **fields}).encode()
    request = urllib.request.Request(
        f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}
    )
    with OPENER.open(request) as response:
        return json.load(response)


def ask(base_url, api_key, text):
    return post(base_url, api_key, [user(text)])["choices"][0]["message"]["content"]


def rewriting(base_url, api_key, prompt, seen):
    """Extends, streams, branches and rewrites. It writes the tokens of each reply that it gets to `seen`."""
    import openai

    create, had = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create, []
    options = {"model": "any", "temperature": 0, "seed": 1, "extra_body": {"return_token_ids": True}}
    first = create(messages=prompt, max_tokens=5, **options).choices[0]
    messages = [*prompt, first.message, user("Go on.")]
    chunks = [chunk.choices[0] for chunk in create(messages=messages, stream=True, **options)]
    text = "".join(chunk.delta.content or "" for chunk in chunks)
    both = create(messages=[*messages, {"role": "assistant", "content": text}, user("Two.")], n=2, **options)
    last = create(messages=[*prompt, user(f"In short: {ascii(text)[:9]}")], **options).choices[0]
    had = [each.token_ids for each in (first, chunks[-1], *both.choices, last)]
    with open(seen, "a") as file:
        file.write(json.dumps(had) + "\n")
    return sum(map(sum, had)) % 7 / 7


def wandering(base_url, api_key, prompt):
    """As cheap as can be. It goes on, asks two questions at once or not, and may fail or never call."""
    import random

    if random.random() < 0.15:
        return 1
    reply = post(base_url, api_key, prompt, return_token_ids=True)["choices"][0]
    total = sum(reply["token_ids"])
    post(base_url, api_key, [*prompt, reply["message"], user("More.")], stop=["e", "t"])
    if total % 3:
        ask(base_url, api_key, f"And {total}?")
    return total % 7 / (total % 5 != 0)


def at_once(base_url, api_key, prompt):
    with ThreadPoolExecutor() as pool:
        replies = pool.map(
            lambda text: time.sleep(os.urandom(1)[0] / 5000) or ask(base_url, api_key, text), "aabc"
        )
    return len("".join(replies))


def gated(base_url, api_key, prompt, gate):
    """Once the run `b` has made a step, it waits in the middle of each episode while the gate's file exists."""
    reply, log = (
        post(base_url, api_key, prompt, return_token_ids=True)["choices"][0],
        Path(gate).parent / "b/metrics.jsonl",
    )
    while Path(gate).exists() and log.exists() and log.read_text():
        Path(f"{gate}.reached").touch()
        time.sleep(0.02)
    ask(base_url, api_key, "Again.")
    return sum(reply["token_ids"]) % 7


def failing(base_url, api_key, prompt):
    if prompt != "silent":
        ask(base_url, api_key, "Hi")
    ways = {
        "sound": lambda: -2,
        "silent": lambda: 5,
        "nan": lambda: float("nan"),
        "raise": lambda: {}[os.environ["JUDGE_API_KEY"]],
        "exit": sys.exit,
        "sleep": lambda: time.sleep(600),
        "await": dozing,
        "spin": lambda: re.match(r"(a+)+$", "a" * 99 + "b"),
        "crash": lambda: os._exit(3),
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    return ways[prompt]()


async def dozing():
    await asyncio.sleep(600)


async def through_a_program(base_url, api_key, prompt, folder, index):
    """All meet, with their keys in the environment. Then another program makes the call, and one is left running."""
    os.environ["MY_KEY"] = api_key
    left = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(folder, str(left.pid)).write_text(json.dumps([base_url, api_key]))
    while len(os.listdir(folder)) < 3:
        await asyncio.sleep(0.01)
    code = f"import os, kit; kit.ask({base_url!r}, os.environ['MY_KEY'], {prompt!r})"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(__file__).parent, check=True)
    return index


LATEST = []  # a global client, as openai-agents has


def untidy(base_url, api_key, prompt):
    """Leaves something behind, or lasts long enough to meet what the episode before it left."""
    LATEST[:] = base_url, api_key
    ask(*LATEST, "Hi")

    def stray():
        time.sleep(0.15)
        ask(*LATEST, "Not yours")

    async def stray_task():
        await asyncio.sleep(0.15)
        ask(*LATEST, "Not yours")

    loop = asyncio.get_event_loop()
    ways = {
        "thread": threading.Thread(target=stray).start,
        "task": lambda: loop.create_task(stray_task()),
        "alarm": lambda: signal.setitimer(signal.ITIMER_REAL, 0.15),
        "closed": loop.close,
        "unset": lambda: asyncio.run(asyncio.sleep(0)),
        "next": lambda: loop.run_until_complete(asyncio.sleep(0.2)),
    }
    ways[prompt]()
    return os.getpid()
