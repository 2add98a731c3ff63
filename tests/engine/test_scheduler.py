"""The scheduler and the state cache's bookkeeping, on a pretend device."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from pretend_device import CONFIG, PretendDevice, next_token, state_ref

from rwkv7.engine.messages import EngineRequest
from rwkv7.engine.sequence import Sequence
from rwkv7.engine.step import SchedulerConfig
from rwkv7.engine.update_pacing import UpdatePacer
from rwkv7.errors import StateMissing
from rwkv7.sampling_params import Sampling
from rwkv7.states import cache as state_cache

READ = Sampling(max_tokens=0)


def alone(request):
    history, tokens = list(request.prompt), []
    while len(tokens) < request.sampling.max_tokens and tokens[-1:] != [0]:
        tokens.append(next_token(history + tokens))
    return tokens


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_arrivals_cancels_evictions_and_erasures_equals_each_request_alone(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(state_cache, "WRITE_DELAY", rng.choice([0, 1000]))
    config = replace(CONFIG, device_cache_slots=rng.choice([1, 3]), host_cache_slots=rng.choice([1, 2, 5]))
    config = replace(config, graph_sizes=(2, 4, 6, 12, 16) if seed % 3 else ())
    rig = PretendDevice(config, lead=seed % 2, files=rng.choice([None, {}, {}]))
    stems = [[rng.randrange(8) for _ in range(40)] for _ in range(2)]
    requests, cancelled = {}, set()
    for request_id in range(80):
        prompt = rng.choice(stems)[: rng.choice([1, 2, 5, 20, 40])] + [rng.randrange(8)] * rng.randrange(3)
        group, durable = rng.choice([("00", False), ("01", True), ("02", True), ("03", True)])
        resume, save = (
            tuple(state_ref(prompt[:end], group, durable) for end in rng.sample([0, 1, 2, 5, 20, 40], 3))
            for _ in range(2)
        )
        sampling = Sampling(max_tokens=rng.choice([0, 1, 2, 9]))
        requests[request_id] = EngineRequest(prompt, sampling, 0, resume, save, merge_updates=rng.random() < 0.5)
        rig.merge = rng.random() < 0.5
        rig.scheduler.add(request_id, requests[request_id])
        for action in rng.choices([rig.step, rig.serve_disk], [3, 1], k=rng.randrange(6)):
            action()
        if rng.random() < 0.3:
            cancelled.add(victim := max(request_id - rng.randrange(5), 0))
            rig.scheduler.remove(victim)
        if rng.random() < 0.05:
            rig.scheduler.forget(group)
    rig.finish()
    for request_id, request in requests.items():
        tokens, expected = rig.tokens(request_id), alone(request)
        assert tokens == (expected[: len(tokens)] if request_id in cancelled else expected)
        if request_id not in cancelled:
            *before, last = rig.updates[request_id]
            assert last.finish_reason
            assert "".join(u.text for u in (*before, last)) == "".join(chr(97 + token) for token in tokens if token)
            assert request.merge_updates or not any(update.earlier_tokens for update in (*before, last))
            assert not any(update.finish_reason for update in before)
    for key, state in (rig.files or {}).values():
        assert key == state_ref(state, key[1]).key


def endless(prompt, **fields):
    return EngineRequest(prompt, Sampling(max_tokens=50, ignore_eos=True), **fields)


def test_streams_advance_in_every_step_while_a_long_prompt_is_read():
    rig = PretendDevice()
    rig.scheduler.add(0, endless([1]))
    rig.step()
    rig.scheduler.add(1, endless([2] * 100))
    for _ in range(10):
        assert [len(feed.tokens) for feed in rig.step().feeds] == [1, CONFIG.mixed_step_tokens - 1]


def test_beside_many_streams_prompts_gather_but_a_lone_one_does_not_wait():
    rig = PretendDevice(
        SchedulerConfig(
            max_sequences=200,
            device_cache_slots=1,
            host_cache_slots=1,
            max_step_tokens=1024,
            max_prefills=200,
            mixed_step_tokens=256,
        )
    )
    for stream in range(150):
        rig.scheduler.add(stream, endless([1]))
    for _ in range(5):
        rig.step()
    prompts_read = []
    for arrival in range(150, 159):
        rig.scheduler.add(arrival, endless([2] * 3))
        prompts_read.append(sum(len(feed.tokens) == 3 for feed in rig.step().feeds))
    assert prompts_read == [1, 0, 0, 0, 4, 0, 0, 0, 4]
    rig.scheduler.add(159, endless([2] * 500))
    assert sum(len(feed.tokens) for feed in rig.step().feeds) == 159 + 128


def saving(length, *also_at):
    prompt = [2] * length
    return EngineRequest(prompt, READ, save=tuple(state_ref(prompt[:end]) for end in (*also_at, length)))


def asking(length):
    return EngineRequest([3] * length, Sampling(max_tokens=1))


@pytest.mark.parametrize(
    ("requests", "reads"),
    [
        ([saving(150)], [[124], [26]]),
        ([saving(200, 150)], [[124], [26], [50]]),
        ([saving(40), asking(55), asking(55)], [[14, 55, 55], [26]]),
        ([asking(60), asking(60), saving(65)], [[60, 60, 4], [61]]),
        ([saving(70)], [[70]]),  # a small step
        ([saving(20), asking(130)], [[20, 130]]),  # it has too few tokens to give up
        ([asking(150)], [[150]]),
        ([EngineRequest([2] * 150, READ)], [[150]]),  # as when a prompt is scored
    ],
)
def test_only_a_read_that_saves_a_state_gives_up_tokens_to_fit_a_graph(requests, reads):
    rig = PretendDevice(
        SchedulerConfig(
            max_sequences=8,
            device_cache_slots=2,
            host_cache_slots=1,
            max_step_tokens=1024,
            max_prefills=8,
            mixed_step_tokens=256,
            graph_sizes=(64, 128, 192, 256),
        )
    )
    for stream in range(4):
        rig.scheduler.add(stream, endless([1]))
    rig.step()
    for number, request in enumerate(requests, 4):
        rig.scheduler.add(number, request)
    assert [[len(feed.tokens) for feed in rig.step().feeds[4:]] for _ in reads] == reads
    assert not rig.scheduler.prefill.sequences


def test_merging_holds_back_neither_the_first_token_nor_the_last():
    rig = PretendDevice(lead=0)
    rig.merge = True
    rig.scheduler.add(0, endless([1], merge_updates=True))
    rig.finish()
    assert [len(update.earlier_tokens) for update in rig.updates[0]] == [0, 48]


@pytest.mark.parametrize("text", ["山", "</a"], ids=["a character", "nearly a stop string"])
def test_text_that_was_not_ready_when_it_was_due_does_not_wait_for_the_next_time(text):
    sequence = Sequence(0, EngineRequest([1], Sampling(max_tokens=50, stop=("</s>",)), merge_updates=True))
    pieces = [bytes([byte]) for byte in range(256)]
    due = [False, True, False, False, False]
    updates = [
        sequence.append_token(byte, pieces, None, not now) for byte, now in zip(f"a{text}b".encode(), due, strict=True)
    ]
    assert [update and update.text for update in updates] == ["a", "", "", text, None]


@pytest.mark.parametrize(("streams", "step_ms", "steps"), [(1, 1, 1), (8, 1.5, 1), (256, 2.8, 10), (1024, 13, 2)])
def test_the_more_streams_the_more_steps_share_an_update_within_30_ms(streams, step_ms, steps):
    pacer = UpdatePacer()
    due = [step for step in range(100) if pacer.is_due(streams, 1 + step * step_ms / 1000)]
    assert {later - earlier for earlier, later in pairwise(due)} == {steps}


def test_streams_are_told_before_a_long_step_that_would_make_them_late():
    pacer, now, told = UpdatePacer(), 1, []
    for tokens, following in pairwise(([256] * 9 + [2048]) * 10):
        now += tokens / 100_000
        if pacer.is_due(256, now, following / tokens):
            told.append(now)
    assert 0.02 < max(later - earlier for earlier, later in pairwise(told)) <= 0.03


def test_a_short_prompt_overtakes_a_long_one_which_still_advances():
    rig = PretendDevice(lead=0)
    rig.scheduler.add(0, endless([1] * 1000))
    rig.scheduler.add(1, endless([2] * 30))
    assert [len(feed.tokens) for feed in rig.step().feeds] == [12, 4]


def test_a_request_waits_for_a_state_that_is_about_to_be_saved():
    rig = PretendDevice()
    rig.scheduler.add(0, EngineRequest([1] * 40, READ, save=(state_ref([1] * 40),)))
    rig.scheduler.add(1, endless([1] * 40 + [2], resume=(state_ref([1] * 40),)))
    rig.finish()
    assert rig.updates[1][-1].cached_tokens == 40


def test_states_that_led_to_a_failure_are_not_kept():
    rig = PretendDevice()
    rig.failing = {0}
    rig.scheduler.add(0, endless([1] * 5, save=(state_ref([1] * 4),)))
    rig.finish()
    rig.scheduler.add(1, endless([1] * 5, resume=(state_ref([1] * 4),)))
    rig.finish()
    assert [bool(update.error) for update in rig.updates[0]] == [True]
    assert rig.updates[1][-1].cached_tokens == 0


def test_a_request_without_its_history_needs_the_state():
    rig, known = PretendDevice(), state_ref([1, 2, 3])
    rig.scheduler.add(0, endless([4], offset=3, resume=(known,)))
    rig.scheduler.add(1, EngineRequest([1, 2, 3], READ, save=(known,)))
    rig.scheduler.add(2, endless([4], offset=3, resume=(known,)))
    rig.finish()
    assert [type(update.error) for update in rig.updates[0]] == [StateMissing]
    assert rig.tokens(2)[0] == next_token([1, 2, 3, 4])


def test_with_room_for_one_and_a_slow_disk_no_durable_state_is_lost_and_streams_go_on():
    config, files = replace(CONFIG, device_cache_slots=1, host_cache_slots=1), {}
    rig = PretendDevice(config, files=files)
    rig.scheduler.add(9, endless([1]))
    states = [state_ref([token] * 3, f"0{token}", durable=True) for token in range(6)]
    for token, state in enumerate(states):
        rig.scheduler.add(token, EngineRequest([token] * 3, READ, save=(state,)))
    for _ in range(60):
        rig.step()
    assert (len(rig.tokens(9)), files) == (50, {})
    rig.finish()
    rig.scheduler.cache.flush()
    rig.finish()

    restarted = PretendDevice(config, files=files)
    for token, state in enumerate(states):
        restarted.scheduler.add(token, endless([7], offset=3, resume=(state,)))
    restarted.finish()
    assert [restarted.tokens(token)[0] for token in range(6)] == [next_token([token] * 3 + [7]) for token in range(6)]


def test_a_state_that_is_replaced_in_time_is_never_written():
    rig = PretendDevice(files={})
    for length in range(1, 9):
        rig.scheduler.add(length, EngineRequest([1] * length, READ, save=(state_ref([1] * length, durable=True),)))
        rig.finish()
    assert (rig.files, rig.host) == ({}, {})
    rig.scheduler.cache.flush()
    rig.finish()
    assert rig.files["00"][1] == [1] * 8


def files_after_closing(rig):
    while rig.scheduler.sequences or not rig.scheduler.cache.all_written:
        rig.scheduler.keep_only_saves()
        rig.scheduler.cache.flush()
        rig.step()
        rig.serve_disk()
    return {group: tokens for group, (_, tokens) in rig.files.items()}


def test_a_save_that_is_overtaken_does_not_replace_the_later_one():
    rig = PretendDevice(files={})
    for number, (tokens, group) in enumerate([([1] * 60, "00"), ([1] * 60, "01"), ([2] * 3, "00")]):
        rig.scheduler.add(number, EngineRequest(tokens, READ, save=(state_ref(tokens, group, durable=True),)))
    rig.finish()
    assert files_after_closing(rig) == {"00": [2] * 3, "01": [1] * 60}


def test_closing_finishes_a_replaced_save_that_forks_wait_for_and_nothing_else():
    rig, reply = PretendDevice(files={}), [1] * 60
    source, fork, second_fork = (state_ref(reply, group, durable=True) for group in ("00", "01", "02"))
    requests = [
        EngineRequest(reply, READ, save=(source,)),
        EngineRequest((), READ, 60, (source,), (fork,)),
        EngineRequest((), READ, 60, (fork,), (second_fork,)),
        EngineRequest([2], READ, save=(state_ref([2], "00", durable=True),)),  # both sources are rewound
        EngineRequest([3], READ, save=(state_ref([3], "01", durable=True),)),
        EngineRequest([4] * 9, READ, save=(state_ref([4] * 9, "03"),)),
        endless([5]),
    ]
    for number, request in enumerate(requests):
        rig.scheduler.add(number, request)
    assert files_after_closing(rig) == {"00": [2], "01": [3], "02": reply}
    assert not (rig.updates[5] or rig.updates[6])


def test_a_second_reading_of_a_cached_state_does_not_replace_the_one_that_follows_it():
    rig, first = PretendDevice(files={}), state_ref([1] * 60, durable=True)
    rig.scheduler.add(0, EngineRequest([1] * 60, READ, save=(first,)))
    rig.finish()
    rig.scheduler.add(1, EngineRequest([1] * 60, READ, save=(first,)))  # a retry with the same reply
    rig.scheduler.add(2, EngineRequest([2], READ, 60, (first,), (state_ref([1] * 60 + [2], durable=True),)))
    rig.finish()
    assert files_after_closing(rig) == {"00": [1] * 60 + [2]}


def test_an_erased_group_is_not_brought_back_by_work_under_way():
    state = state_ref([1] * 40, durable=True)
    rig = PretendDevice(files={"00": (state.key, [1] * 40)})
    rig.scheduler.add(0, endless([1] * 41, resume=(state,)))
    rig.scheduler.add(1, EngineRequest([1] * 40, READ, save=(state,)))
    rig.step()
    rig.scheduler.forget("00")
    rig.finish()
    assert state not in rig.scheduler.cache


def test_sessions_that_fit_on_the_device_are_never_copied_to_the_host():
    rig, histories = (
        PretendDevice(replace(CONFIG, device_cache_slots=6)),
        {group: [int(group)] for group in ("01", "02", "03")},
    )
    for turn in range(12):
        group, history = list(histories.items())[turn % 3]
        before, checkpoint = state_ref(history, group, durable=True), state_ref([*history, 4], group)
        rig.scheduler.add(2 * turn, endless([*history, 4, 5], resume=(before,), save=(checkpoint,)))
        rig.finish()
        history += [4, 6]
        after = state_ref(history, group, durable=True)
        rig.scheduler.add(2 * turn + 1, EngineRequest(history, READ, resume=(checkpoint,), save=(after,)))
        rig.finish()
    assert rig.updates[22][-1].cached_tokens == 7
    assert rig.host == {}


def test_beside_streams_a_crowd_of_short_prompts_gets_larger_steps_than_a_long_one():
    def rows(prompts):
        rig = PretendDevice(
            replace(CONFIG, max_sequences=20, max_step_tokens=64, max_prefills=20, mixed_step_tokens=16)
        )
        rig.scheduler.add(0, endless([1]))
        rig.step()
        for number, prompt in enumerate(prompts, 1):
            rig.scheduler.add(number, endless(prompt))
        return sum(len(feed.tokens) for feed in rig.step().feeds)

    assert (rows([[2] * 60]), rows([[2] * 4] * 15), rows([[2] * 60, *[[2] * 4] * 15])) == (16, 32, 16)
