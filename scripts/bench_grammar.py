"""How much requests with a JSON schema slow the plain streams beside them, against as many plain requests.

python scripts/bench_grammar.py [URL [PLAINxOTHERS,...]]
"""

import asyncio
import sys
import time
from typing import Any

from rwkv7.bench.cases import parse_cases
from rwkv7.bench.client import stream
from rwkv7.bench.generate import sampled

TOKENS, ROUNDS = 256, 2
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
# No reply can end this early, so both kinds of neighbour send equally long requests.
SCHEMA = {"type": "array", "items": PERSON | {"required": ["name", "age"]}, "minItems": TOKENS}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}


async def plain_rate(url: str, plain: int, others: int, fields: dict[str, Any]) -> float:
    async def client(rounds: int, fields: dict[str, Any]) -> None:
        body = {"messages": [{"role": "user", "content": "List some people."}], **sampled(TOKENS), **fields}
        for _ in range(rounds):
            await stream(url, "chat/completions", body)

    async with asyncio.TaskGroup() as group:
        neighbours = [group.create_task(client(sys.maxsize, fields)) for _ in range(others)]
        start = time.perf_counter()
        await asyncio.gather(*(client(ROUNDS, {}) for _ in range(plain)))
        seconds = time.perf_counter() - start
        for neighbour in neighbours:
            neighbour.cancel()
    return plain * ROUNDS * TOKENS / seconds


def main(url: str = "http://127.0.0.1:8000", cases: str = "1x1,32x32,192x64") -> None:
    print(
        "| Plain streams | Others | Beside plain, tokens/s | Beside constrained | Change |\n|---:|---:|---:|---:|---:|"
    )
    for plain, others in parse_cases(cases):
        before, after = (asyncio.run(plain_rate(url, plain, others, fields)) for fields in ({}, CONSTRAINED))
        print(f"| {plain} | {others} | {before:,.0f} | {after:,.0f} | {after / before - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
