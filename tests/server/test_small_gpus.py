"""The large models in four bits, with the default options, in the memory that an 8 GB or a 12 GB card has free."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from server import serve

SHARES_THE_GPU = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) > 1
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(SHARES_THE_GPU, reason="needs the whole GPU: add -n0")]

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture
def leave_free():
    """Takes all of the GPU's memory but so many bytes, from which the server's CUDA context has to come too."""
    held = []

    def leave(size):
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        if free < size:
            pytest.skip("this GPU is too small")
        held.append(torch.empty(free - size, dtype=torch.uint8, device="cuda"))

    yield leave
    held.clear()
    torch.cuda.empty_cache()


def tokens(count):
    return torch.randint(1, 65000, (count,)).tolist()


@pytest.mark.parametrize(("size", "free"), [("7.2B", 7.3e9), ("13.3B", 11.3e9)])
def test_a_burst_of_long_prompts_scores_and_schemas(leave_free, size, free):
    leave_free(int(free))
    with serve(f"synthetic:{size}", "--quantize", "int4") as server, server.client() as client:
        model = client.models.list().data[0].id
        complete = partial(client.completions.create, model=model)
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        messages = [{"role": "user", "content": "Well?"}]
        with ThreadPoolExecutor(128) as pool:
            prompts = [pool.submit(complete, prompt=tokens(9000), max_tokens=8) for _ in range(4)]
            scores = [pool.submit(complete, prompt=tokens(2500), max_tokens=1, echo=True, logprobs=5) for _ in range(3)]
            streams = [pool.submit(complete, prompt=tokens(20), max_tokens=24, logprobs=5) for _ in range(96)]
            chat = partial(client.chat.completions.create, model=model, messages=messages, max_tokens=24)
            objects = [pool.submit(chat, response_format=schema) for _ in range(16)]
        assert [reply.result().usage.prompt_tokens >= 9000 for reply in prompts] == [True] * 4
        assert all(len(reply.result().choices[0].logprobs.token_logprobs) >= 2500 for reply in scores)
        assert all(reply.result().choices[0].finish_reason in ("length", "stop") for reply in streams)
        assert all(reply.result().choices[0].message.content.lstrip().startswith("{") for reply in objects)
    print(server.log_text[:3000])
    assert "with Triton kernels (int4" in server.log_text
    assert "The kernels are within" in server.log_text
    assert "Traceback" not in server.log_text
