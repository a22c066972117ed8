"""A sampler that reads from a script."""

import threading

from syncline.samples import Completion

END = "<|im_end|>"


class Script:
    """`say(prompt's text)` gives each reply, as text or ids. None leaves the request waiting."""

    def __init__(self, tokenizer, say=lambda prompt: "Fine." + END):
        self.tokenizer, self.say, self.requests, self.waiting = tokenizer, say, [], {}
        self.sessions, self._woken = set(), threading.Event()

    def lines(self, *lines):
        left = iter(lines)
        self.say = lambda prompt: next(left)

    def submit(self, requests):
        self.requests += requests.values()
        self.sessions |= {each.session for each in requests.values()}
        self.waiting |= {
            key: (each, self.say(self.tokenizer.decode(each.prompt_ids))) for key, each in requests.items()
        }

    def poll(self, request_ids, passes):
        ready = [key for key, (_, line) in self.waiting.items() if line is not None]
        if not ready and self._woken.wait(0.05):
            self._woken.clear()
        return {key: self._completion(*self.waiting.pop(key)) for key in ready}

    def cancel(self, keys):
        self.sessions -= set(keys)
        self.waiting = {key: each for key, each in self.waiting.items() if key not in keys}

    def wake(self):
        self._woken.set()

    def _completion(self, request, line):
        whole = line if isinstance(line, list) else self.tokenizer.encode(line, add_special_tokens=False)
        ids = whole[: request.max_new_tokens]
        logprobs = [-1 - index / 8 for index in range(len(ids))]
        return Completion(ids, logprobs, [], [0] * len(ids), "stop" if ids == whole else "length")
