import importlib.resources
import json
import pickle
import random
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from model_files import bpe_definition, refused, write_json, write_vocabulary
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from rwkv7.weights.tokenizer import WINDOW, TooManyTokens
from rwkv7.weights.tokenizer_choice import open_tokenizer

TEXT = "hello hello,   café <é> 汉字 🦜\r\n\n\t\x7f\x85\u2028"


@pytest.fixture(scope="module")
def world():
    return open_tokenizer("world")


@pytest.fixture
def open_definition(tmp_path):
    return lambda definition: open_tokenizer(str(write_json(tmp_path / "tokenizer.json", definition)))


@pytest.fixture
def bpe(open_definition):
    return open_definition(bpe_definition())


@pytest.fixture(params=["world", "bpe", "bytes"])
def tokenizer(request):
    return open_tokenizer("bytes") if request.param == "bytes" else request.getfixturevalue(request.param)


def test_world_matches_the_reference_cases(world, reference):
    for case in json.loads((reference / "tokenizer-cases.json").read_text(encoding="utf-8"))["cases"]:
        assert world.encode(case["text"]) == case["ids"]
        assert world.decode(case["ids"]) == case["text"]


def test_world_matches_the_official_tokenizer(world):
    official = TRIE_TOKENIZER(str(importlib.resources.files("rwkv") / "rwkv_vocab_v20230424.txt"))
    assert world.pieces == [b"", *(official.idx2token[i] for i in range(1, 65530))]
    # Every entry, and a cut-off copy of each, beside random neighbours.
    pieces = world.pieces + [piece[:-1] for piece in world.pieces]
    random.Random(0).shuffle(pieces)
    text = b"".join(pieces).decode(errors="ignore")
    assert world.encode(text) == official.encode(text)


def test_world_reads_one_endless_word(world):
    assert world.encode(" " * 128 * 8000) == [65529] * 8000  # quadratic matching would never finish


@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
def test_a_long_text_has_the_ids_that_the_library_gives_it_whole(open_definition, monkeypatch, normalizer):
    demo = json.loads((importlib.resources.files("rwkv7.weights") / "demo/tokenizer.json").read_bytes())
    tokenizer = open_definition(demo | {"normalizer": normalizer})
    words = ["the", " river", "'s", ".", "\n", " ", "1", "e\u0301", "汉字", "🦜", "ing", "-", "\ud83d"]
    choose = random.Random(0).choice
    text = "".join(choose(words) * choose([1] * 60 + [7, 1500]) for _ in range(3000))
    monkeypatch.setattr("rwkv7.weights.tokenizer.WINDOW", len(text))
    whole = tokenizer.encode(text)
    monkeypatch.setattr("rwkv7.weights.tokenizer.WINDOW", 2048)
    assert tokenizer.encode(text) == whole


def test_a_limit_is_met_and_then_passed(tokenizer):
    for text in (TEXT, TEXT * (WINDOW // 10)):
        ids = tokenizer.encode(text)
        assert tokenizer.encode(text, len(ids)) == ids
        with pytest.raises(TooManyTokens):
            tokenizer.encode(text, len(ids) - 1)


def test_text_past_the_limit_is_not_encoded(world):
    text = "a river " * 2**21
    tracemalloc.start()
    with pytest.raises(TooManyTokens):
        world.encode(text, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 2


def test_round_trip(tokenizer):
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.encode("") == []


@pytest.mark.parametrize("text", ["<|endoftext|>", "a<|padding|>", "end of text…", "<|rwkv_tokenizer_end_of_text|>"])
def test_text_never_becomes_a_special_token(tokenizer, text):
    assert b"".join(pieces := [tokenizer.pieces[i] for i in tokenizer.encode(text)]) == text.encode()
    assert all(pieces)


def test_lone_surrogates_are_replaced(tokenizer):
    assert tokenizer.encode(json.loads(r'"a\ud83d b\udc00"')) == tokenizer.encode("a\ufffd b\ufffd")


def test_decode_survives_any_id(tokenizer):
    half = tokenizer.encode("🦜")[:-1]
    assert tokenizer.decode([0, -1, len(tokenizer.pieces), *tokenizer.encode("a"), *half]) == "a\ufffd"


def test_threads_share_one_tokenizer(tokenizer):
    texts = [TEXT[i:] * 200 for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == [tokenizer.encode(text) for text in texts]


@pytest.mark.parametrize("tokenizer", ["world", "bpe"], indirect=True)
def test_other_threads_run_during_a_long_encode(tokenizer):
    another_ran = threading.Event()

    def encode_until_another_runs():
        # One encode frees the GIL for about a millisecond, which a busy machine may give to another process.
        deadline = time.monotonic() + 10
        while not another_ran.is_set() and time.monotonic() < deadline:
            tokenizer.encode(TEXT * 5000)
        return another_ran.is_set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # from here the worker is never made to hand over the GIL
    try:
        with ThreadPoolExecutor(1) as pool:
            interrupted = pool.submit(encode_until_another_runs)
            another_ran.set()
    finally:
        sys.setswitchinterval(interval)
    assert interrupted.result()


def test_a_pickle_works_in_a_process_without_torch_or_the_file(world, bpe, tmp_path):
    (tmp_path / "tokenizer.json").unlink()
    sent = [world, bpe, open_tokenizer("bytes")]
    script = (
        "import pickle, sys; tokenizers, text = pickle.load(sys.stdin.buffer);"
        "pickle.dump(([(t.encode(text), t.pieces) for t in tokenizers], 'torch' in sys.modules), sys.stdout.buffer)"
    )
    reply = subprocess.check_output([sys.executable, "-P", "-c", script], input=pickle.dumps((sent, TEXT)))
    assert pickle.loads(reply) == ([(t.encode(TEXT), t.pieces) for t in sent], False)


def test_bytes_are_their_own_ids():
    assert open_tokenizer("bytes").encode("\0aé") == [0, 97, 0xC3, 0xA9]


def test_bpe_pieces(bpe):
    assert bpe.pieces[:3] == [b"", b"", b"!"]
    assert bpe.pieces[258:] == [b"he", b"ll", b"hell", b"hello", b" hello", "é".encode(), b"   ", "<é>".encode()]
    assert bpe.encode("hello hello   <é>é") == [261, 262, 264, 265, 263]


def test_bpe_ignores_settings_for_training(open_definition, bpe):
    definition = bpe_definition()
    definition["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    definition["model"]["dropout"] = 0.9
    assert open_definition(definition).encode(TEXT) == bpe.encode(TEXT)


def test_bpe_saved_by_the_installed_library(tmp_path, bpe):
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).save(str(tmp_path / "saved.json"))
    assert open_tokenizer(str(tmp_path / "saved.json")).encode(TEXT) == bpe.encode(TEXT)


@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="this version reads both formats")
def test_bpe_saved_by_a_later_library(open_definition):
    with refused("pip install -U tokenizers"):
        open_definition(bpe_definition() | {"version": "2.0"})


def make_hello_special(definition):
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 261, "content": "hello"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d: d["model"].pop("merges"), "not a BPE"),
        (lambda d: d["model"]["vocab"].update({"▁the": 266}), "not byte-level"),
        (lambda d: d["model"]["vocab"].pop("z"), "no token for byte 0x7a"),
        (lambda d: d["model"]["vocab"].update({"zz": 10**12}), "ids up to"),
        (lambda d: d["added_tokens"].pop(0), "id 0"),
        (lambda d: d["pre_tokenizer"].update(add_prefix_space=True), "Cannot use"),
        (lambda d: d.update(normalizer={"type": "Lowercase"}), "do not spell"),
        (lambda d: d["added_tokens"][-1].update(lstrip=True), "do not spell"),
        (make_hello_special, "do not spell"),
        (lambda d: d.update(added_tokens=[3]), "Cannot use"),
    ],
)
def test_bpe_without_exact_bytes_is_refused(open_definition, spoil, cause):
    definition = bpe_definition()
    spoil(definition)
    with refused(cause):
        open_definition(definition)


@pytest.mark.parametrize("resave", [bytes, lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\xef\xbb\xbf" + b + b"\n"])
def test_own_vocabulary_file(tmp_path, resave):
    path = write_vocabulary(tmp_path / "vocab.txt", ["ab", "abc", "it's ", " \n", "é"])
    path.write_bytes(resave(path.read_bytes()))
    assert open_tokenizer(str(path)).encode("abcabit's  \néa") == [258, 257, 259, 260, 261, 98]


@pytest.mark.parametrize("line", ["257 'ab' 3", "300 'ab' 2", "257 'ab", "257 ab 2", "257 12 2", "257 '' 0", "words"])
def test_bad_vocabulary_line(tmp_path, line):
    path = write_vocabulary(tmp_path / "vocab.txt", [])
    path.write_text(path.read_text() + line)
    with refused("Line 257"):
        open_tokenizer(str(path))


@pytest.mark.parametrize(("content", "cause"), [(b"", "no token for byte"), (b"\xff\xfe1\0", "not UTF-8")])
def test_bad_vocabulary_file(tmp_path, content, cause):
    (tmp_path / "vocab.txt").write_bytes(content)
    with refused(cause):
        open_tokenizer(str(tmp_path / "vocab.txt"))
