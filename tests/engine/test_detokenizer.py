import random

import pytest

from rwkv7.engine.detokenizer import Detokenizer
from rwkv7.weights.tokenizer_choice import open_tokenizer


def test_any_ids_stream_as_they_decode_at_once():
    pieces, rng = open_tokenizer("world").pieces, random.Random(0)
    broken = [piece for piece in pieces if piece.decode(errors="ignore").encode() != piece]
    for _ in range(500):
        chosen = [rng.choice(rng.choice([pieces, broken, broken])) for _ in range(12)]
        stream = Detokenizer()
        text = "".join(map(stream.add, chosen)) + stream.add(b"", last=True)
        assert text == b"".join(chosen).decode(errors="replace")


@pytest.mark.parametrize("seed", range(5))
def test_stops_cut_where_a_plain_search_does(seed):
    rng = random.Random(seed)
    for _ in range(500):
        stops = ["".join(rng.choices("ab\n界", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        data = "".join(rng.choices("ab\n界", k=20)).encode()
        stream, out, end = Detokenizer(stops), "", 0
        while end < len(data) and not stream.stopped:
            start, end = end, end + rng.randint(1, 5)
            out += stream.add(data[start:end], last=end >= len(data))
            seen = data[:end].decode(errors="ignore")
            cuts = [seen.find(stop) for stop in stops if stop in seen]
            assert stream.stopped == bool(cuts)
        assert out == seen[: min(cuts, default=None)]


def test_only_what_could_become_a_stop_is_held_back():
    stream = Detokenizer(["\n\nUser:"])
    assert [stream.add(piece) for piece in (b"a\n", b"\nUs", b"e it\n")] == ["a", "", "\n\nUse it"]
