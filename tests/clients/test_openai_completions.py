"""Raw completions and the tokenizer's routes."""

import json
from itertools import accumulate

import pytest

TEXT = "A river is wet."
END = "<|rwkv_end_of_text|>"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on this route


def complete(http, **body):
    """Not through the strict client, whose types lack the null that OpenAI itself sends for a first token."""
    response = http.post("/v1/completions", json={"temperature": 0} | body)
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)["choices"]


def test_echo_scores_the_prompt_as_the_official_package_does(client, judge):
    completion = client.completions.create(model="demo", prompt=TEXT, echo=True, logprobs=2, max_tokens=0)
    choice, tokens = completion.choices[0], judge.encode(TEXT)
    rows, scored = judge.logprobs([0, *tokens])[:-1], choice.logprobs
    assert (choice.text, "".join(scored.tokens), completion.usage.completion_tokens) == (TEXT, TEXT, 0)
    assert scored.token_logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scored.top_logprobs] == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)
    assert scored.text_offset == [0, *accumulate(map(len, scored.tokens[:-1]))]


def test_one_entry_for_each_token_sent_and_each_generated(http):
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"0": 100}}
    given, added = (choice["logprobs"] for choice in complete(http, prompt=[[0, 70, 71], [70, 71]], **body))
    assert given["tokens"] == [END, *added["tokens"]] and added["tokens"][2:] == [END]
    assert given["token_logprobs"] == [None, *added["token_logprobs"]] and given["top_logprobs"][0] is None
    (bare,) = complete(http, prompt=[70], add_special_tokens=False, **body | {"max_tokens": 0})
    assert bare["logprobs"]["token_logprobs"] == [None]


def test_parts_of_characters_have_names_of_their_own(http):
    (choice,) = complete(http, prompt="🦜", echo=True, logprobs=20, max_tokens=0)
    assert choice["logprobs"]["tokens"] == [rf"bytes:\x{byte:02x}" for byte in "🦜".encode()]
    assert all(len(top) >= 20 for top in choice["logprobs"]["top_logprobs"])


@pytest.mark.parametrize("fields", [{"echo": True}, {"logprobs": 0}, {"echo": True, "logprobs": 2}])
def test_a_stream_adds_up_to_the_whole(server, http, fields):
    request = {
        "model": "demo",
        "prompt": [TEXT * 12, "The"],
        "n": 2,
        "seed": 3,
        "temperature": 1,
        "max_tokens": 6,
    } | fields
    chunks = [chunk.choices[0] for chunk in server.client().completions.create(**request, stream=True)]
    for whole in complete(http, **request):
        own = [chunk for chunk in chunks if chunk.index == whole["index"]]
        assert "".join(chunk.text for chunk in own) == whole["text"]
        assert whole["text"].startswith(request["prompt"][whole["index"] // 2]) == ("echo" in fields)
        for column in ("tokens", "text_offset") if "logprobs" in fields else ():
            assert [item for chunk in own for item in getattr(chunk.logprobs, column)] == whole["logprobs"][column]


def test_a_session_scores_as_the_whole_text_does_and_repeats_its_scores(http, judge):
    first, second = judge.encode("A river is"), judge.encode(" wet." * 40)
    complete(http, prompt=first, max_tokens=0, session_id="scored")
    body = {"echo": True, "logprobs": 2, "max_tokens": 2, "temperature": 0}
    request = {"json": body | {"prompt": second, "session_id": "scored"}, "headers": {"Idempotency-Key": "1"}}
    turn, again = (http.post("/v1/completions", **request).json()["choices"] for _ in range(2))
    whole = complete(http, **body, prompt=first + second)[0]["logprobs"]["token_logprobs"]
    assert turn[0]["logprobs"]["token_logprobs"] == pytest.approx(whole[len(first) :], abs=1e-4)
    assert again == turn and http.get("/v1/sessions/scored").json()["turns"] == 2


def test_suffix_asks_for_the_middle(http):
    filled = complete(http, prompt="A river", suffix=" of water.", logprobs=0, max_tokens=3)
    assert filled == complete(http, prompt="✿prefix✿✿suffix✿ of water.✿middle✿A river", logprobs=0, max_tokens=3)


def test_raw_text_can_be_held_to_a_schema(http):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    (choice,) = complete(http, prompt="A", max_tokens=40, response_format=response_format)
    assert list(map(type, json.loads(choice["text"]))) == [bool, bool]


def test_the_tokenizers_routes(http, judge):
    def tokenize(text, **fields):
        return http.post("/tokenize", json={"prompt": text, **fields}).json()["tokens"]

    assert http.get("/tokenizer_info").json()["eos_token"] == END
    assert tokenize(TEXT) == [0, *judge.encode(TEXT)]
    assert tokenize(END) == tokenize(END, add_special_tokens=False) == [0]
    within = tokenize(f"🦜{END}", add_special_tokens=False)
    assert 0 not in within and http.post("/detokenize", json={"tokens": within}).json() == {"prompt": f"🦜{END}"}
    assert http.post("/detokenize", json={"tokens": [4096]}).json()["error"]["param"] == "tokens"


def test_models(client):
    assert client.models.retrieve("demo") == client.models.list().data[0]
