"""What the engine sends to its loop."""

import pickle
import tracemalloc

from calls import exact
from random_model import write_random_model

from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest, Submit
from rwkv7.engine.sequence import Sequence
from rwkv7.engine.worker import ThreadWorker
from rwkv7.sampling_params import Sampling


def test_the_choices_of_a_prompt_share_one_array_across_processes(tmp_path, monkeypatch):
    sent, prompts = [], [[1] * 1000, [2] * 1000]
    with Engine(exact(write_random_model(tmp_path / "model.pth"))) as engine:
        monkeypatch.setattr(ThreadWorker, "send", lambda self, command: sent.append(pickle.dumps(command, 5)))
        engine.submit_all(
            [EngineRequest(prompt, Sampling(seed=seed)) for prompt in prompts for seed in range(8)], print
        )
    (submit,) = (command for command in map(pickle.loads, sent) if isinstance(command, Submit))
    received = [request.prompt for request in submit.requests.values()]
    assert list(map(list, received)) == [prompts[0]] * 8 + [prompts[1]] * 8
    assert len(set(map(id, received))) == 2


def test_biases_that_choices_share_are_checked_once(tmp_path):
    class Counted(dict):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    biases = Counted({1: 1.0})
    with Engine(exact(write_random_model(tmp_path / "model.pth"))) as engine:
        choices = [EngineRequest([1], Sampling(max_tokens=0, seed=seed, logit_bias=biases)) for seed in range(8)]
        engine.submit_all(choices, lambda update: None)
        assert biases.passes == 1


def test_waiting_choices_hold_no_copy_of_their_stop_tokens():
    request = EngineRequest([1], Sampling(stop_token_ids=tuple(range(1024))))
    tracemalloc.start()
    choices = [Sequence(number, request) for number in range(128)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size / len(choices) < 4096
