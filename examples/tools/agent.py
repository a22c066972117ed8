"""An agent on the `openai` client. It knows nothing of syncline, and would run as it is against any such API."""

import json
from typing import Any

from directory import find_room
from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()  # each new one reads all the system's certificates
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "find_room",
        "description": "Finds a person's room.",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    },
}


def run(base_url: str, api_key: str, prompt: list[Any], answer: str) -> float:
    """1 for the right answer, and a half for only looking the right person up."""
    client, messages, found = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP), list(prompt), []
    for _ in range(2):
        message = (
            client.chat.completions.create(model="any", messages=messages, tools=[TOOL]).choices[0].message
        )
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            try:
                found.append(find_room(**json.loads(call.function.arguments)))
            except (LookupError, TypeError) as error:
                found.append(str(error))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found[-1]})
    return 1.0 if (message.content or "").strip() == answer else 0.5 * (answer in found)
