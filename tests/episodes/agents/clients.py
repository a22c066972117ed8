"""One agent in each of the usual libraries, written as their manuals write it. Each returns 1 if it did its job."""

import json
import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


def with_openai(base_url, api_key, prompt, stream):
    import openai
    import pydantic

    client, messages = (
        openai.OpenAI(base_url=base_url, api_key=api_key),
        [{"role": "user", "content": prompt}],
    )
    tools = [openai.pydantic_function_tool(pydantic.create_model("add", a=(int, ...), b=(int, ...)))]
    while True:
        if stream:
            with client.chat.completions.stream(model="any", messages=messages, tools=tools) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = (
                client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
            )
        if not message.tool_calls:
            return message.content == "It is 5."
        messages.append(message)
        for call in message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


async def with_openai_agents(base_url, api_key, prompt, stream):
    import agents
    import openai

    agents.set_default_openai_client(
        openai.AsyncOpenAI(base_url=base_url, api_key=api_key), use_for_tracing=False
    )
    agent = agents.Agent(name="Adder", instructions="Add.", tools=[agents.function_tool(add)])
    if not stream:
        return (await agents.Runner.run(agent, prompt)).final_output == "It is 5."
    result = agents.Runner.run_streamed(agent, prompt)
    kinds = [event.data.type async for event in result.stream_events() if event.type == "raw_response_event"]
    return result.final_output == "It is 5." and "response.output_text.delta" in kinds


async def with_openai_agents_on_chat(base_url, api_key, prompt, stream):
    import agents

    agents.set_default_openai_api("chat_completions")
    return await with_openai_agents(base_url, api_key, prompt, stream)


def with_smolagents(base_url, api_key, prompt, stream):
    import smolagents

    model = smolagents.OpenAIModel("any", api_base=base_url, api_key=api_key)
    agent = smolagents.ToolCallingAgent(
        [smolagents.tool(add)], model, stream_outputs=stream, verbosity_level=-1
    )
    return agent.run(prompt) == "It is 5."


def with_langchain(base_url, api_key, prompt, stream):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=base_url, api_key=api_key, streaming=stream, stream_usage=True)
    model, messages = model.bind_tools([adder := tool(add)]), [("user", prompt)]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *map(adder.invoke, reply.tool_calls)]
    return reply.content == "It is 5." and reply.usage_metadata["output_tokens"] > 0
