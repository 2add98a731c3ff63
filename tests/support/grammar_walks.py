"""Asks llguidance what a grammar allows, byte by byte, with the engine's limits."""

import functools

from rwkv7.engine.grammar import compile_grammar, index_vocabulary
from rwkv7.weights.tokenizer import ByteTokenizer

vocabulary = functools.cache(lambda: index_vocabulary(ByteTokenizer()))


@functools.lru_cache(4)
def start_of(grammar):
    matcher = compile_grammar(vocabulary(), grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(grammar, text):
    matcher = start_of(grammar).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_text(grammar, rng, longest=400):
    """Text that the grammar allows, or None if it grew too long. No step may be a dead end."""
    matcher, written = start_of(grammar).deep_copy(), bytearray()
    while len(written) < longest:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), (written, matcher.get_error())
        if allowed[0] == 0:
            assert matcher.is_accepting(), written
            return written.decode()
        closing = [token for token in allowed if token in b'"]},']
        written.append(rng.choice(closing if closing and rng.random() < 0.6 else allowed))
        matcher.consume_token(written[-1])
    return None
