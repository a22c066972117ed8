"""The ways in which models write tool calls, as regular expressions. White space may stand between the parts."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Tags:
    """Each argument is bare text between two tags."""

    opening: str  # with the group `key`, and `string` if the tag says whether the value is one
    closing: str
    end: str  # of the call
    word: str = "parameter"  # which an opening tag that is misspelt is likely to keep


@dataclass(frozen=True)
class Format:
    """`opening`, then one or more calls, then `closing`. A call is its `head` and its `body`."""

    opening: str  # TOOLS stands for any tool's name
    head: str  # with the group `name` and perhaps `id`. Without them, the body is an object that has both
    body: Literal["json", "literal"] | Tags
    closing: str = ""
    resumes: str = r"\Z"  # where reading goes on after a malformed call, whose strings may spell other calls
    framing: str = "(?!)"  # what stands around a turn's text, and is no part of it


_NAME = r"(?P<name>[\w.-]++)"
_DSML = "\uff5cDSML\uff5c ?"

FORMATS = {
    "Hermes": Format(
        "<tool_call>", "", "json", r"</tool_call>|\Z", resumes=r"</tool_call>(?=\s*<tool_call>)|\Z"
    ),
    # An answer may be a JSON object too.
    "Llama 3": Format(
        r'<\|python_tag\|>|\A[\s;,]*(?=\{\s*"name"\s*:\s*"TOOLS"'
        r'|\{(?=\s*"(?:name|type|parameters)")(?=.*"name"\s*:).*"(?:parameters|arguments)"\s*:)',
        "",
        "json",
    ),
    "Mistral": Format(r"\[TOOL_CALLS\]", rf"{_NAME}(?:\[CALL_ID\](?P<id>\w*))?\[ARGS\]", "json"),
    "Mistral 7B": Format(r"\[TOOL_CALLS\]", r"[\[,]", "json", r"\]"),
    "gpt-oss": Format(
        r"(?:<\|channel\|>\w+)? to=(?=[\w. -]+<\|)",
        rf"(?:functions\.)?{_NAME}[\w <|>]*?<\|message\|>",
        "json",
        framing=r"<\|start\|>assistant|<\|channel\|>\w++[\w <|>]*?<\|message\|>|<\|end\|>",
    ),
    "OLMo 3": Format("<function_calls>", rf",?\s*{_NAME}(?=\()", "literal", r"</function_calls>|\Z"),
    "LFM2": Format(
        r"<\|tool_call_start\|>", rf"[\[,]\s*{_NAME}(?=\()", "literal", r"\]\s*(?:<\|tool_call_end\|>|\Z)"
    ),
    "Gemma 4": Format(r"<\|tool_call>", rf"call:{_NAME}(?=\{{)", "literal", r"<tool_call\|>|\Z"),
    "Qwen3-Coder": Format(
        "<tool_call>|(?=<function=)",
        f"<function={_NAME}>",
        Tags(r"<parameter=(?P<key>[\w.-]+)>\n?", r"\n?</parameter>", "</function>"),
        r"</tool_call>|\Z",
    ),
    "GLM-4": Format(
        "<tool_call>",
        _NAME,
        Tags(r"<arg_key>(?P<key>[\w.-]+)</arg_key>\s*<arg_value>", "</arg_value>", "</tool_call>", "arg_"),
    ),
    "DeepSeek": Format(
        rf"<{_DSML}\w*calls>",
        f'<{_DSML}invoke name="{_NAME}">',
        Tags(
            rf'<{_DSML}parameter name="(?P<key>[\w.-]+)" string="(?P<string>true|false)">',
            f"</{_DSML}parameter>",
            f"</{_DSML}invoke>",
        ),
        rf"</{_DSML}\w*calls>|\Z",
    ),
}
NO_CALLS = Format("(?!)", "", "json")
