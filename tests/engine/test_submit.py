"""What the engine sends to its loop."""

import pickle

from calls import exact
from random_model import write_random_model

from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest, Submit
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
