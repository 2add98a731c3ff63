"""The loop on a pretend GPU, which is always a step ahead of what is reported."""

from contextlib import nullcontext
from queue import SimpleQueue
from types import SimpleNamespace

from rwkv7.engine.core import EngineCore
from rwkv7.engine.messages import EngineRequest, Submit
from rwkv7.engine.step import SchedulerConfig, StepOutput
from rwkv7.engine.update_pacing import UpdatePacer
from rwkv7.sampling_params import Sampling
from rwkv7.weights.tokenizer import ByteTokenizer


def test_the_pacer_hears_of_a_long_step_at_the_end_of_the_one_before(monkeypatch):
    inbox, sizes, growths = SimpleQueue(), [], []

    def launch(step):
        sizes.append(step.token_count)
        if len(sizes) == 2:
            inbox.put(Submit({1: EngineRequest([1] * 99, Sampling(max_tokens=0))}))
        if len(sizes) == 4:
            inbox.put(None)
        return lambda: StepOutput([1] * len(step.sampled))

    executor = SimpleNamespace(
        config=SchedulerConfig(4, 0, 0, 1024, 4, 256),
        info=SimpleNamespace(tokenizer=ByteTokenizer()),
        runs_ahead=True,
        vocabulary=None,
        active=nullcontext,
        launch=launch,
    )
    monkeypatch.setattr(UpdatePacer, "is_due", lambda self, streams, now, growth: growths.append(growth))
    inbox.put(Submit({0: EngineRequest([1], Sampling(max_tokens=10))}))
    EngineCore(executor, None, inbox, lambda report: None).run()
    assert sizes == [1, 1, 100, 1]
    assert growths == [1, 100, 0.01]
