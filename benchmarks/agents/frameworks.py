"""One tool loop in an agent framework. `clients` runs it, in an environment that has them."""

import asyncio
import sys
from pathlib import Path


def lookup(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


def run_agents_sdk(url):
    from openai import AsyncOpenAI

    from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled

    set_tracing_disabled(True)
    set_default_openai_client(AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"), False)
    agent = Agent(name="reader", model="auto", tools=[function_tool(lookup)])

    async def run_streamed_and_buffered():
        streamed = Runner.run_streamed(agent, "Read the note.")
        async for _ in streamed.stream_events():
            pass
        return streamed.final_output, (await Runner.run(agent, "Read the note.")).final_output

    return asyncio.run(run_streamed_and_buffered())


def run_langchain(url):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    question = {"messages": [{"role": "user", "content": "Read the note."}]}
    for streaming in (False, True):
        shared = {"model": "auto", "api_key": "unused", "streaming": streaming}
        for model in (
            ChatOpenAI(base_url=f"{url}/v1", **shared),
            ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **shared),
            ChatAnthropic(base_url=url, **shared),
        ):
            yield create_agent(model, [lookup]).invoke(question)["messages"][-1].text


if __name__ == "__main__":
    name, url = sys.argv[1:]
    [output] = set({"agents": run_agents_sdk, "langchain": run_langchain}[name](url))
    print(output)
