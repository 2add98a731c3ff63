"""Scheduling rounds, and giving their tokens to the sequences. It touches no tensor."""

from collections import abc
from itertools import groupby

from rwkv7.engine.messages import Update
from rwkv7.engine.sequence import Sequence
from rwkv7.engine.speculation.drafted import Drafted, chunks_to_read
from rwkv7.engine.speculation.lookup import Lookup
from rwkv7.engine.speculation.policy import Offer
from rwkv7.engine.step import SpeculationConfig, Step, StepOutput
from rwkv7.kernels.sequence_feed import DISCARDED, MOST_DRAFTS, SAMPLED, Feed

Guesser = Lookup | Drafted


class Rounds:
    """Turns a step of few decodes and no prefill into a round, if its guesses are likely to pay.

    A round is scheduled as if all its guesses were right, and its output takes back what was not. A drafter's next
    round needs nothing from that output, so it is queued behind. Any other step waits: an empty step has the loop fetch
    what is under way. Steps without guesses overlap as ever, and a crowd is not even looked at.
    """

    def __init__(self, config: SpeculationConfig, pieces: abc.Sequence[bytes]) -> None:
        self._config, self._pieces = config, pieces
        self._most_sequences = config.most_rows // 2
        self._guessers: dict[Sequence, Guesser] = {}
        self.under_way = 0  # rounds whose output has not been seen

    def schedule(self, step: Step, decodes: list[Sequence], load: int) -> list[Sequence]:
        """Make the step a round of the decodes, or return those for a plain step. `load` counts all that decode."""
        if load > self._most_sequences:
            return decodes
        counts = self._choose_counts(self._offers(decodes), len(decodes))
        if not counts:
            return [] if self.under_way else decodes
        if any(map(self._must_wait, decodes if self.under_way else counts)):
            return []
        step.is_round, step.follows_round = True, self.under_way > 0
        self.under_way += 1
        for sequence in decodes:
            self._add_rows(step, sequence, counts.get(sequence, 0))
        return []

    def schedule_drafter(self, step: Step, prefilling: abc.Iterable[Sequence], load: int) -> None:
        """Have the drafter read a step that is complete, and make the guesses for the next."""
        if not self._config.drafter_window or load > self._most_sequences:
            return
        if not step.is_round:
            sequences = (*step.sampled, *step.prefill_only, *prefilling)
            step.drafter_chunks = chunks_to_read(step.feeds, sequences, self._config.drafter_window)
        sampled = {sequence: self._guesser(sequence) for sequence in step.sampled}
        guessers = {sequence: guesser for sequence, guesser in sampled.items() if isinstance(guesser, Drafted)}
        step.drafts = max(self._choose_counts(dict.fromkeys(guessers, MOST_DRAFTS), load).values(), default=0)
        for guesser in guessers.values():
            guesser.available = step.drafts

    def guesses_to_mask(self, sequence: Sequence, load: int) -> list[int]:
        if load > self._most_sequences:
            return []
        guesser = self._guesser(sequence)
        guesser.follow(sequence.generated)
        return guesser.guesses(self._choose_counts({sequence: guesser.available}, load).get(sequence, 0))

    def update(self, step: Step, output: StepOutput, fail: abc.Callable[[Sequence], Update]) -> list[Update]:
        """Take back what was scheduled for wrong guesses, and return the updates. `fail` is for logits not finite."""
        self.under_way -= 1
        logprobs, updates = dict(zip(step.logprob_rows, output.logprobs, strict=True)), []
        for sequence, group in groupby(range(len(step.sampled)), step.sampled.__getitem__):
            rows = list(group)
            kept = [row for row in rows if output.tokens[row] != DISCARDED]
            if sequence.finished:
                continue
            sequence.position -= len(rows) - len(kept)
            sequence.scheduled -= len(rows) - len(kept)
            self._guessers[sequence].record(accepted=len(kept) - 1, rejected=len(rows) - len(kept))
            for row in kept:
                if output.tokens[row] < 0:
                    updates.append(fail(sequence))
                    break
                update = sequence.append_token(output.tokens[row], self._pieces, logprobs.get(row), row != kept[-1])
                if update and (update.finish_reason or row == kept[-1]):
                    accepted = min(row + 1, kept[-1]) - rows[0]
                    updates.append(update._replace(guesses=(accepted, len(rows) - 1 - accepted)))
                    break
                if update:
                    updates.append(update)
        return updates

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _guesser(self, sequence: Sequence) -> Guesser:
        """A drafter's guesses stay on the device, where a grammar cannot read them. So a grammar gets a lookup."""
        if sequence not in self._guessers:
            prompt, sampling, config = sequence.request.prompt, sequence.sampling, self._config
            if config.drafter_window and sampling.grammar is None:
                self._guessers[sequence] = Drafted()
            else:
                self._guessers[sequence] = Lookup(prompt, sampling.max_tokens, config.fixed_guesses or 0)
        return self._guessers[sequence]

    def _must_wait(self, sequence: Sequence) -> bool:
        """Whether its rows depend on tokens that are under way: a lookup's guesses do, and so may its `min_tokens`."""
        seen, min_tokens = len(sequence.generated), sequence.sampling.min_tokens
        if seen == sequence.scheduled:
            return False
        return isinstance(self._guessers[sequence], Lookup) or seen < min_tokens <= sequence.scheduled

    def _most_guesses(self, sequence: Sequence, guesser: Guesser) -> int:
        """Return how many guesses a sequence has, and room for. A round's rows all share the slot's biases."""
        sampling = sequence.sampling
        limit = sampling.min_tokens if sequence.scheduled < sampling.min_tokens else sampling.max_tokens
        available = guesser.available if sequence.mask is None else len(sequence.masked_guesses)
        return min(available, limit - sequence.scheduled - 1)

    def _offers(self, decodes: list[Sequence]) -> dict[Sequence, int]:
        """Show each guesser its sequence's new tokens, and return how many guesses those that have any can bring."""
        offers = {}
        for sequence in decodes:
            guesser = self._guesser(sequence)
            guesser.follow(sequence.generated)
            if guesser.available and (count := self._most_guesses(sequence, guesser)):
                offers[sequence] = count
        return offers

    def _choose_counts(self, most: abc.Mapping[Sequence, int], load: int) -> dict[Sequence, int]:
        """Return the numbers of guesses of those that should make any, in a step of `load` sequences."""
        if not most:
            return {}
        if fixed := self._config.fixed_guesses:
            share = (self._config.most_rows - load) // len(most)
            return {sequence: min(count, share, fixed) for sequence, count in most.items()}
        offers, waits = [], 0
        for sequence, count in most.items():
            guesser, unseen = self._guessers[sequence], 0
            if isinstance(guesser, Lookup):  # it waits for the tokens under way, and then for the round's
                unseen = sequence.scheduled - len(sequence.generated)
                waits = max(waits, 2 if unseen else 1)
            offers.append(Offer(guesser.acceptance.rate, count, unseen))
        counts = self._config.costs.choose(offers, load, waits)
        return {sequence: count for sequence, count in zip(most, counts, strict=True) if count}

    def _add_rows(self, step: Step, sequence: Sequence, count: int) -> None:
        """Add a sequence's last token and `count` guesses, as if all of them were right."""
        first, guesses = len(step.sampled), self._guessers[sequence].guesses(count)
        step.sample([sequence] * (1 + count))
        for index, (guess, mask) in enumerate(sequence.masked_guesses[:count]):
            guesses[index], step.masks[first + 1 + index] = guess, mask
        step.feeds.append(Feed(sequence.slot, sequence.position, (SAMPLED, *guesses)))
        sequence.position += 1 + count
