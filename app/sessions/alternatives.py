"""The other ways in which a conversation went on from a turn: replaced turns that were kept.

A branch is a turn with all those after it. The log holds the selected branch as its own turns, and the first of them
holds the other branches. So a turn that is added at the end reads none of them, and whatever erases, copies or exports
a turn does the same to its alternatives.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rwkv7.errors import RequestError
from rwkv7.sessions.records import Turn

Branch = Sequence[Turn]

MAX_ALTERNATIVES = 100  # of one turn. They share its record, which is written again for each.
MAX_DEPTH = 40  # of branches within branches, which JSON's parsers follow by recursion


def all_branches(selected: Branch) -> list[Branch]:
    """Return a branch and its alternatives, oldest first, in the form in which a turn holds them."""
    first, *later = (replace(turn, receipt=None) for turn in selected)
    own = [replace(first, alternatives=(), place=0), *later]
    return [*first.alternatives[: first.place], own, *first.alternatives[first.place :]]


def select_branch(selected: Branch, place: object) -> Branch:
    """Return the branch at `place` among all of them, holding the others."""
    branches = all_branches(selected)
    if isinstance(place, bool) or not isinstance(place, int) or not 0 <= place < len(branches):
        raise RequestError(f"alternative must be a whole number from 0 to {len(branches) - 1}", "alternative")
    first, *later = branches.pop(place)
    check_size(branches, "alternative")
    return [replace(first, alternatives=branches, place=place), *later]


def check_size(alternatives: Sequence[Branch], param: str | None = None, depth: int = 1) -> None:
    """Refuse alternatives that are too many or too deep for one turn to hold."""
    if len(alternatives) >= MAX_ALTERNATIVES:
        raise RequestError(f"a turn can have at most {MAX_ALTERNATIVES} alternatives: fork before it", param)
    if alternatives and depth > MAX_DEPTH:
        raise RequestError(f"alternatives can lie at most {MAX_DEPTH} deep within each other: fork instead", param)
    for branch in alternatives:
        for turn in branch:
            check_size(turn.alternatives, param, depth + 1)


def map_alternatives(turn: Turn, change: Callable[[Turn], Turn]) -> Turn:
    """Return the turn with `change` applied to every turn of its alternatives, at any depth."""
    branches = [[change(map_alternatives(each, change)) for each in branch] for branch in turn.alternatives]
    return replace(turn, alternatives=branches) if branches else turn


def is_well_formed(turn: Turn) -> bool:
    return 0 <= turn.place <= len(turn.alternatives) and all(turn.alternatives)
