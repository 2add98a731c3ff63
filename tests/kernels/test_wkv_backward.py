"""The training kernels and their references against float64 autograd through the plain recurrence."""

import math

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, ON_GPU, error, identical, needs_triton, normal

from rwkv7.autograd import wkv7
from rwkv7.kernels.wkv.training.autograd import recurrence
from rwkv7.kernels.wkv.training.tiles import RecurrenceInputs

LIMIT = 0.01
NAMES = ["y", "last", *(f"d{name}" for name in RecurrenceInputs._fields), "dstate"]


def draw(lengths, heads, repeated=False, decay_bias=-3, size=64, dtype=torch.float16):
    """The inputs of test_wkv.py, and a state for each sequence."""

    def rows():
        drawn = normal(1 if repeated else sum(lengths), heads, size, dtype=torch.float32)
        return drawn.expand(sum(lengths), -1, -1)

    removal, w = F.normalize(rows(), dim=-1), -math.exp(-0.5) * (2 * rows() + decay_bias).sigmoid()
    tokens = rows() / 2, w, rows() / 2, rows() / 2, -removal, removal * (rows() + 2 * repeated).sigmoid()
    return [*(x.half().to(dtype) for x in tokens), normal(len(lengths), heads, size, size, dtype=torch.float32) / 2]


def exact(r, w, k, v, a, b, states, lengths):
    steps, ys, last = zip(r, w.exp(), k, v, a, b, strict=True), [], []
    for state, length in zip(states, lengths, strict=True):
        for _ in range(length):
            r, decay, k, v, a, b = (x[:, None] for x in next(steps))
            state = state * decay + (state @ a.mT) * b + v.mT * k
            ys.append((state * r).sum(-1))
        last.append(state)
    return torch.stack(ys), torch.stack(last)


def fused(*arguments):
    return recurrence(RecurrenceInputs(*arguments[:6]), *arguments[6:], fused=True)


def reference(*arguments):
    return recurrence(RecurrenceInputs(*arguments[:6]), *arguments[6:], fused=False)


def differentiate(run, inputs, lengths, upstream):
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = run(*inputs, lengths)
    upstream = [given.to(output.dtype) for given, output in zip(upstream, outputs, strict=True)]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, upstream)]


def errors(run, inputs, lengths, upstream):
    expected = differentiate(exact, [x.double() for x in inputs], lengths, upstream)
    return dict(zip(NAMES, map(error, differentiate(run, inputs, lengths, upstream), expected), strict=True))


def assert_close(found, limit=LIMIT):
    assert all(value < limit for value in found.values()), found


def any_upstream(inputs):
    return normal(*inputs[0].shape), normal(*inputs[-1].shape)


both = pytest.mark.parametrize("run", [pytest.param(fused, marks=needs_triton), reference])


@both
def test_ragged_sequences_each_from_its_own_state(run, record_property):
    lengths = [63, 1, 0, 2, 64, 130, 65, 700] if ON_GPU else [1, 64, 0, 65, 7]
    inputs = draw(lengths, heads=2)
    upstream = any_upstream(inputs)
    actual = differentiate(run, inputs, lengths, upstream)
    expected = differentiate(exact, [x.double() for x in inputs], lengths, upstream)
    # Each sequence by itself, or the long ones would hide the short.
    worst = {}
    for name, ours, theirs in zip(NAMES, actual, expected, strict=True):
        sizes = lengths if ours.ndim == 3 else 1
        pairs = zip(ours.split(sizes), theirs.split(sizes), strict=True)
        worst[name] = float(torch.tensor([error(*pair) for pair in pairs if pair[0].numel()]).max())
    record_property("errors", worst)
    assert_close(worst)


@both
@pytest.mark.parametrize("case", ["random", "repeated", "repeated gradient too"])
def test_a_long_sequence(run, case, record_property):
    tokens, heads = (4096, 8) if ON_GPU else (130 if case == "random" else 320, 1)
    inputs = draw([tokens], heads, repeated=case != "random")
    dy = normal(1 if "too" in case else tokens, heads, 64, std=0.01).expand(tokens, -1, -1)
    found = errors(run, inputs, [tokens], (dy, normal(1, heads, 64, 64, std=0.01)))
    record_property("errors", found)
    assert_close(found)


@both
@pytest.mark.parametrize("decay_bias", [30, -30])
def test_fastest_and_slowest_decay_over_a_full_chunk(run, decay_bias):
    inputs = draw([64], heads=1, decay_bias=decay_bias)
    assert_close(errors(run, inputs, [64], any_upstream(inputs)))


@needs_triton
def test_gradients_far_outside_the_range_of_fp16_keep_their_precision():
    inputs = draw([40], heads=2, dtype=torch.float32)
    sizes = torch.tensor([1e-12, 1e9], device=DEVICE)
    dy, d_last = any_upstream(inputs)
    upstream = dy * sizes[:, None], d_last * sizes[:, None, None]
    actual = differentiate(fused, inputs, [40], upstream)
    expected = differentiate(exact, [x.double() for x in inputs], [40], upstream)
    for head in range(2):
        assert_close({n: error(x[:, head], y[:, head]) for n, x, y in zip(NAMES, actual, expected, strict=True)})


@pytest.mark.parametrize("size", [8, 128])
def test_the_reference_is_exact_in_float64_for_any_head_size(size):
    inputs = [x.double() for x in draw([70, 3], heads=2, size=size)]
    assert_close(errors(wkv7, inputs, [70, 3], any_upstream(inputs)), 1e-10)


def test_results_have_the_types_of_their_inputs_and_either_output_may_go_unused():
    inputs = draw([5], heads=1)
    inputs[1] = inputs[1].float()
    inputs = [x.requires_grad_() for x in inputs]
    y, last = wkv7(*inputs, [5])
    assert (y.dtype, last.dtype) == (torch.float16, torch.float32)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for ours, theirs in zip((y, last), exact(*wide, [5]), strict=True):
        actual = torch.autograd.grad(ours.sum(), inputs[1:], retain_graph=True)
        expected = torch.autograd.grad(theirs.sum(), wide[1:], retain_graph=True)
        assert [x.dtype for x in actual] == [x.dtype for x in inputs[1:]]
        assert all(error(*pair) < LIMIT for pair in zip(actual, expected, strict=True))


def test_autocast_changes_nothing():
    inputs = draw([70, 3], heads=2, dtype=torch.bfloat16)
    upstream = any_upstream(inputs)
    expected = differentiate(wkv7, inputs, [70, 3], upstream)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert all(map(torch.equal, differentiate(wkv7, inputs, [70, 3], upstream), expected))


@pytest.mark.parametrize(
    ("index", "change", "complaint"),
    [
        (2, lambda k: k[1:], "must all be"),
        (3, lambda v: v.float(), "as r is"),
        (6, lambda state: state[:1], "state must be"),
        (6, lambda state: state.long(), "floating-point"),
        (7, lambda lengths: [2, 2], "add up to the 5 tokens"),
        (7, lambda lengths: [6, -1], "add up to the 5 tokens"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(index, change, complaint):
    arguments = [*draw([2, 3], heads=1), [2, 3]]
    arguments[index] = change(arguments[index])
    with pytest.raises(ValueError, match=complaint):
        wkv7(*arguments)


@pytest.mark.gpu
def test_the_public_function_runs_the_kernels_and_they_repeat_bit_for_bit():
    lengths = [3000, 1, 1095]
    inputs = draw(lengths, heads=32)
    upstream = any_upstream(inputs)
    first = differentiate(fused, inputs, lengths, upstream)
    for _ in range(50):
        assert all(map(identical, differentiate(wkv7, inputs, lengths, upstream), first))
