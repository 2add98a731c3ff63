"""Asks the MCP server that the arguments start for its tools, and makes the demo model call one of them."""

import asyncio
import json
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from openai import OpenAI


async def list_tools(command, *arguments):
    server = StdioServerParameters(command=command, args=list(arguments))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        return [tool.model_dump(by_alias=True) for tool in (await session.list_tools()).tools]


listed = asyncio.run(list_tools(*sys.argv[1:]))
functions = [{"name": t["name"], "description": t["description"], "parameters": t["inputSchema"]} for t in listed]
client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
request = {
    "model": "rwkv7",
    "messages": [{"role": "user", "content": "Hello!"}],
    "tools": [{"type": "function", "function": function} for function in functions],
    "max_tokens": 60,
}
message = client.chat.completions.create(**request, tool_choice="required").choices[0].message
print(json.dumps({"listed": [tool["name"] for tool in listed], "called": message.tool_calls[0].function.name}))
