"""`score`, `forward` and scored prompts against the official package, on a CPU and on a GPU."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from official import official_model
from random_model import write_random_model

from rwkv7 import LLM, RequestError, SamplingParams
from rwkv7.engine.executor import Executor
from rwkv7.service.request import GenerationRequest

GREEDY = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)
CONTEXT = random.Random(0).choices(range(1, 256), k=700)
LABELS = [random.Random(n).choices(range(1, 256), k=1 + n % 4) for n in range(100)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("score") / "random.pth")


@pytest.fixture(scope="module")
def official(model):
    network = official_model(model)

    def run(tokens, state=None):
        with torch.no_grad():
            logits, state = network.forward(list(tokens), state and [each.clone() for each in state], full_output=True)
        return logits.view(len(tokens), -1), state

    return run


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def tolerance(device):
    """Of one logit, or one token's log-probability."""
    return 2e-4 if device == "cpu" else 0.06


def load(model, device, **options):
    return LLM(model, device=device, dtype="float32" if device == "cpu" else None, **options)


@pytest.fixture(scope="module")
def llm(model, device, tmp_path_factory):
    with load(model, device, max_batch=16, data_dir=tmp_path_factory.mktemp("data")) as llm:
        yield llm


@pytest.fixture(scope="module")
def cramped(model, device):
    """Fewer slots than labels, room for one cached state in each tier, and no prefix cache."""
    with load(model, device, max_batch=3, prefix_cache=False, device_cache=0, host_cache=0) as llm:
        yield llm


@pytest.fixture
def tokens_read(monkeypatch):
    counts, launch = [], Executor.launch
    monkeypatch.setattr(Executor, "launch", lambda self, step: counts.append(step.token_count) or launch(self, step))
    return counts


def official_scores(official, context, labels):
    logits, state = official(context)
    scores = []
    for label in labels:
        rows = torch.cat([logits[-1:], official(label, state)[0][:-1]]).log_softmax(1)
        scores.append(rows[range(len(label)), label].sum().item())
    return scores


@pytest.mark.parametrize("which", ["llm", "cramped"])
def test_scores_are_the_official_ones_and_the_context_is_read_once(
    request, which, device, official, tolerance, tokens_read
):
    labels = [*LABELS, CONTEXT[:600]]  # the last is longer than a step on a CPU
    scores = request.getfixturevalue(which).score(CONTEXT, labels)
    for score, wanted, label in zip(scores, official_scores(official, [0, *CONTEXT], labels), labels, strict=True):
        assert score == pytest.approx(wanted, abs=tolerance * len(label))
    assert sum(tokens_read) == 1 + len(CONTEXT) + sum(len(label) - 1 for label in labels)


def test_text_and_special_tokens(llm, official, tolerance):
    labels = [" yes", "n", " yes", "é"]
    ids = [list(label.encode()) for label in labels]
    for context, special, read in [("Is it?", True, b"\0Is it?"), ("Is it?", False, b"Is it?"), ("", True, b"\0")]:
        scores = llm.score(context, iter(labels), add_special_tokens=special)
        assert scores == pytest.approx(official_scores(official, read, ids), abs=4 * tolerance)


def test_calls_that_evict_each_others_context_stay_right(cramped, official, tolerance):
    contexts = [CONTEXT[start : start + 40] for start in range(5)]
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(lambda context: cramped.score(context, LABELS[:16]), contexts))
    for context, scores in zip(contexts, results, strict=True):
        assert scores == pytest.approx(official_scores(official, [0, *context], LABELS[:16]), abs=4 * tolerance)


def echo(llm, prompts, **fields):
    """Score prompts as lm-eval has /v1/completions do it."""
    params = SamplingParams(max_tokens=1, temperature=0)
    request = GenerationRequest(prompts=prompts, params=params, logprobs=1, score_prompt=True, **fields)
    return llm._service.prepare(request).wait()


def check_echoes(replies, prompts, official, tolerance):
    for reply, prompt in zip(replies, prompts, strict=True):
        rows = official([0, *prompt])[0].log_softmax(1)
        assert [token for token, _ in reply.prompt_scores] == prompt
        scores = [scored for _, scored in (*reply.prompt_scores, *reply.scores)]
        wanted = rows[range(len(rows)), prompt + reply.token_ids].tolist()
        assert [each.logprob for each in scores] == pytest.approx(wanted, abs=tolerance)
        assert [each.top[0][1] for each in scores] == pytest.approx(rows.amax(1).tolist(), abs=tolerance)


def test_the_choices_of_one_batch_share_their_context(cramped, official, tolerance, tokens_read):
    prompts = [CONTEXT[:150] + [label] * label for label in (9, 1, 5, 2)]
    check_echoes(echo(cramped, prompts), prompts, official, tolerance)
    assert sum(tokens_read) == 151 + 9 + (1 + 1) + (1 + 5) + (1 + 2)


@pytest.mark.parametrize(("length", "reread"), [(1, 0), (6, 401 - 256 - 1)])
def test_choices_in_requests_of_their_own_share_it_too(llm, official, tolerance, tokens_read, length, reread):
    prompts = [CONTEXT[length : length + 400] + [label] * length for label in (1, 2, 3, 4)]
    check_echoes([echo(llm, [prompt])[0] for prompt in prompts], prompts, official, tolerance)
    assert sum(tokens_read) == 401 + length + reread + 3 * (1 + length)


def test_scores_are_shared_with_no_other_owner_and_are_erased_with_a_session(llm, tokens_read):
    prompt = CONTEXT[100:160]
    assert [echo(llm, [prompt], owner=owner)[0].cached_tokens for owner in ("local", "ada", "local")] == [0, 0, 59]
    llm.sessions.append("erased", text="a")
    llm.sessions.delete("erased")
    (reply,) = echo(llm, [prompt])
    assert reply.cached_tokens == 0 and len(reply.prompt_scores) == 60


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_of_prompts_has_the_scores_of_each_alone(llm, official, tolerance, seed):
    rng, prompts = random.Random(seed), [CONTEXT[300 + seed : 370]]
    for _ in range(11):
        start = rng.choice(prompts)[: rng.randrange(90)]
        prompts.append(start + rng.choices(range(1, 4), k=rng.choice([0, 1, 3, 40])))
    replies = [*echo(llm, prompts[:6]), *echo(llm, prompts[6:9], stream=True), *echo(llm, prompts[9:])]
    check_echoes(replies, prompts, official, tolerance)


def test_forward_gives_the_official_logits_and_state(llm, model, official, tolerance):
    tokens = CONTEXT[:300]
    wanted, wanted_state = official(tokens)
    logits, state = llm.forward(tokens, all_tokens=True)
    torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=0)
    torch.testing.assert_close(state["wkv"], torch.stack(wanted_state[1::3]), atol=tolerance, rtol=0)
    torch.testing.assert_close(llm.forward(torch.tensor(tokens)).output, wanted[-1], atol=tolerance, rtol=0)

    hidden, _ = llm.forward(tokens, output="hidden", all_tokens=True)
    head = torch.load(model)["head.weight"].float()
    torch.testing.assert_close(hidden @ head.T, wanted, atol=tolerance, rtol=0)


def test_forward_continues_from_a_state_and_leaves_it_alone(llm, official, tolerance):
    wanted, _ = official(CONTEXT[:100])
    _, state = llm.forward(CONTEXT[:30])
    kept = {name: tensor.clone() for name, tensor in state.items()}
    for end in (31, 100, 31):
        logits, _ = llm.forward(CONTEXT[30:end], state, all_tokens=True)
        torch.testing.assert_close(logits, wanted[30:end], atol=tolerance, rtol=0)
    torch.testing.assert_close(state, kept, atol=0, rtol=0)


def test_running_requests_are_not_disturbed(cramped, official, tolerance):
    scored = SamplingParams(**vars(GREEDY) | {"logprobs": 0})
    _, state = cramped.forward(CONTEXT[:5])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(cramped.generate, [[1, 2], [3, 4], [5, 6]], scored)
        while not running.done():
            _, state = cramped.forward(CONTEXT[:9], state, all_tokens=True)
            cramped.score(CONTEXT[:9], LABELS[:4])
    for prompt, result in zip([[1, 2], [3, 4], [5, 6]], running.result(), strict=True):
        rows = official([0, *prompt, *result.token_ids])[0][2:-1].log_softmax(1)
        assert [each.logprob for each in result.logprobs] == pytest.approx(rows.amax(1).tolist(), abs=2 * tolerance)


def test_an_uploaded_state_starts_where_the_official_package_does(llm, official, tolerance, tmp_path):
    wkv = torch.randn(2, 2, 64, 64) / 10
    torch.save({f"blocks.{layer}.att.time_state": each for layer, each in enumerate(wkv)}, tmp_path / "tuned.pth")
    llm.states.put("tuned", tmp_path / "tuned.pth")
    start = [tensor for each in wkv for tensor in (torch.zeros(128), each, torch.zeros(128))]
    wanted, _ = official(CONTEXT[:20], start)
    for _ in range(2):  # the second time it comes from the device's cache
        logits, _ = llm.forward(CONTEXT[:20], "tuned", all_tokens=True)
        torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=0)
    (score,) = llm.score(CONTEXT[:17], [CONTEXT[17:20]], state="tuned")
    assert score == pytest.approx(
        wanted[16:19].log_softmax(1)[range(3), CONTEXT[17:20]].sum().item(), abs=3 * tolerance
    )


def test_bad_input_names_its_field(llm):
    _, state = llm.forward([1])
    for call, param in [
        (lambda: llm.score("a", "b"), "continuations"),
        (lambda: llm.score("a", [1, 2]), "continuations"),
        (lambda: llm.score("a", []), "continuations"),
        (lambda: llm.score("a", ["b", ""]), "continuations"),
        (lambda: llm.score("a", [[256]]), "continuations"),
        (lambda: llm.score(["a"], ["b"]), "context"),
        (lambda: llm.score("", ["b"], add_special_tokens=False), "context"),
        (lambda: llm.score("a", ["b"], state="none"), "state"),
        (lambda: llm.forward([]), "tokens"),
        (lambda: llm.forward("text"), "tokens"),
        (lambda: llm.forward([256]), "tokens"),
        (lambda: llm.forward([1], output="attention"), "output"),
        (lambda: llm.forward([1], {"wkv": state["wkv"]}), "state"),
        (lambda: llm.forward([1], state | {"wkv": state["wkv"] / 0}), "state"),
    ]:
        with pytest.raises(RequestError) as caught:
            call()
        assert caught.value.param == param
