"""Chunked prefill: sharing the tokens of a step between prompts."""

from bisect import bisect_right
from operator import attrgetter

from rwkv7.engine.sequence import Sequence
from rwkv7.engine.step import ReadoutChunk, SchedulerConfig, ScoredChunk, Step
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.states.cache import StateCache

# Any prompt, however short, slows a step of many decodes by a third. So beside those, prompts gather for a few steps.
_DECODES_PER_DELAY_STEP, _MAX_DELAY_STEPS = 48, 6
_MAX_LOGIT_ROWS = 128  # that one sequence sends to the host in a step

_prefill_left = attrgetter("prefill_left")


class ChunkedPrefill:
    """Short prompts go first, and the oldest is sure of a quarter of each step, so none starves."""

    def __init__(self, config: SchedulerConfig, cache: StateCache) -> None:
        self._config, self._cache = config, cache
        self.sequences: dict[int, Sequence] = {}  # by id, oldest first
        self._steps_since_prefill = 0

    def schedule(self, step: Step) -> list[Sequence]:
        """Add chunks of prompts to a step that holds its decodes. Returns the sequences that can decode next."""
        decodes = len(step.feeds)
        self._steps_since_prefill += 1
        if not self.sequences or self._should_delay(decodes):
            return []
        self._steps_since_prefill = 0
        budget = self._token_budget(decodes)
        oldest, *others = self.sequences.values()
        others.sort(key=_prefill_left)
        single_tokens = bisect_right(others, 1, key=_prefill_left)  # the kernels take those as decodes
        shortest = others[: single_tokens + self._config.max_prefills - 1]
        batch = sorted([oldest, *shortest], key=_prefill_left)
        trimmed = self._trim_to_graph(batch, decodes, budget)
        reserved = min(oldest.prefill_left, -(-budget // 4))
        budget -= reserved
        for sequence in batch:
            if sequence is oldest:
                budget += reserved
            if budget:
                budget -= self._add_chunk(sequence, min(budget, trimmed.get(sequence, budget)), step)
        return step.sampled[decodes:]

    def _should_delay(self, decodes: int) -> bool:
        if self._steps_since_prefill > min(decodes // _DECODES_PER_DELAY_STEP, _MAX_DELAY_STEPS):
            return False
        return sum(map(_prefill_left, self.sequences.values())) < self._config.mixed_step_tokens - decodes

    def _token_budget(self, decodes: int) -> int:
        """Return the tokens left for prompts. Decodes count, because a larger step is padded to the next graph."""
        if not decodes:
            return self._config.max_step_tokens
        size = self._config.mixed_step_tokens
        lengths = list(map(_prefill_left, self.sequences.values()))
        if sum(lengths) > size >= 4 * max(lengths):
            size *= 2  # a crowd of short prompts is soon over, and none of them decodes until then
        return min(max(size - decodes, size // 2), self._config.max_step_tokens - decodes)

    def _trim_to_graph(self, batch: list[Sequence], decodes: int, budget: int) -> dict[Sequence, int]:
        """Shorten the chunk of one sequence that only saves a state, if the step then fills a graph without padding."""
        savers = [sequence for sequence in batch if sequence.saves and not sequence.sampling.max_tokens]
        if not (decodes and savers):
            return {}
        tokens = sum(map(_largest_chunk, batch))
        fitting = max((size - decodes for size in self._config.graph_sizes if size - decodes <= tokens), default=0)
        chunk = _largest_chunk(savers[-1]) - (tokens - fitting)
        worth_a_further_step = fitting >= self._config.mixed_step_tokens // 4
        return {savers[-1]: chunk} if tokens < budget and chunk > 0 and worth_a_further_step else {}

    def _add_chunk(self, sequence: Sequence, limit: int, step: Step) -> int:
        """Add up to `limit` tokens, and return how many. A save ends the chunk: states are copied between passes."""
        start, saves, generates = sequence.position, sequence.saves, sequence.sampling.max_tokens > 0
        readout = sequence.request.readout
        if readout and readout.all_tokens and readout.kind == "logits":
            limit = min(limit, _MAX_LOGIT_ROWS)
        while saves and saves[0].position == start < sequence.prompt_end and saves[0] in self._cache:
            self._cache.save(saves.pop(0), sequence.slot, step.copies_after)  # which copies nothing
        end = sequence.position = min(start + limit, saves[0].position if saves else sequence.prompt_end)
        while saves and saves[0].position == end:
            if self._cache.save(saves[0], sequence.slot, step.copies_after):
                sequence.used_states.append(saves[0])
            elif not generates:
                break  # until a file is written, which makes room. A reply does not wait for that.
            del saves[0]
        done = end == sequence.prompt_end and not saves
        if end > start:
            _ask_for_outputs(sequence, start, end, step)
            step.feeds.append(Feed(sequence.slot, start, sequence.prompt_tokens(start, end), done and generates))
        if done:
            del self.sequences[sequence.id]
            if generates:
                step.sample([sequence])
            else:
                step.prefill_only.append(sequence)
        return end - start


def _ask_for_outputs(sequence: Sequence, start: int, end: int, step: Step) -> None:
    """Add what a sequence wants to know about the chunk that is to be the step's next feed."""
    feed, readout = len(step.feeds), sequence.request.readout
    if sequence.scored_from is not None:
        first = max(start, sequence.scored_from)
        targets = sequence.prompt_tokens(first + 1, end + 1)
        if targets:
            step.scored.append(ScoredChunk(sequence, feed, first - start, targets))
    if readout and end == sequence.prompt_end:
        step.readouts.append(ReadoutChunk(sequence, feed, readout))
    elif readout and readout.all_tokens:
        step.readouts.append(ReadoutChunk(sequence, feed, readout._replace(state=False)))


def _largest_chunk(sequence: Sequence) -> int:
    later_saves = (state_ref.position for state_ref in sequence.saves if state_ref.position > sequence.position)
    return next(later_saves, sequence.prompt_end) - sequence.position
