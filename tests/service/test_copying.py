"""That the quick `replace` does what the standard one does."""

import dataclasses

import pytest

from rwkv7.copying import replace
from rwkv7.errors import RequestError
from rwkv7.sampling_params import Sampling
from rwkv7.service.request import GenerationRequest


def test_a_copy_equals_the_standard_one_and_leaves_the_original_alone():
    original, changes = Sampling(max_tokens=3, top_k=5), {"top_k": None, "stop": ("a",)}
    assert replace(original, **changes) == dataclasses.replace(original, **changes) != original
    assert original == Sampling(max_tokens=3, top_k=5)


def test_a_copy_is_checked():
    with pytest.raises(RequestError, match="needs a session_id"):
        replace(GenerationRequest(), keep_partial=True)
