"""Changes to decoded data that leave it well formed, so that they get past a parser."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from random import Random
from typing import Any

NUMBERS = (
    *(0, 1, -1, -2, 2, 7, 255, 256, 1000, 65_536, 10**6, 10**9, 10**12, 3 * 10**15, 4 * 10**18),
    *(2**31 - 1, 2**31, -(2**31) - 1, 2**32, 2**53, 2**62 - 1, 2**62, 2**63 - 1, -(2**63)),
)
TEXTS = ("", " ", "x", "0", "-1", "²", "9" * 30, "9" * 5000, "\0", "\n", '"', "'", "%s{}[", "前🔥", "\udcff", "../x")
_OTHERS = (None, True, False, 0.5, -0.5, 1e-9, 1e30, 1e308, float("inf"), float("nan"), 2**64, 10**30, [], {}, [[]])
_LONGEST_ROW = 9

Place = tuple[Any, Any]  # a container and a key of it


def mutate(data: Any, random: Random, gently: bool) -> Any:
    """Changes a place or a whole column. Kinds of place are drawn alike, or long lists would take every draw."""
    holder = [data]
    columns = defaultdict(list)
    for path, place in _places(holder, ()):
        columns[path].append(place)
    column = random.choice(list(columns.values()))
    places = column if random.random() < (0.05 if gently else 0.2) else [random.choice(column)]
    change, seed = random.choice(_GENTLE_CHANGES if gently else _CHANGES), random.random()
    peer = copy.deepcopy(_value_at(random.choice(column)))
    for container, key in reversed(places):
        change(container, key, Random(seed), peer)
    return holder[0] if holder else None


def nearby(value: Any, random: Random) -> Any:
    """Another value of the same type."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        step = random.choice((1, -1)) * 10 ** random.randrange(13)
        return random.choice((value + step, value + step, -value, value * 1000, random.choice(NUMBERS), 0))
    if isinstance(value, str):
        cut = random.randrange(len(value) + 1)
        spliced = value[:cut] + random.choice(TEXTS) + value[cut:]
        return random.choice((value[:cut], spliced, value.rstrip("0123456789") + random.choice(TEXTS), *TEXTS[:3]))
    if isinstance(value, list):
        return random.choice(([], value[::-1], value[:1], value[1:], value + copy.deepcopy(value[:50])))
    return {} if isinstance(value, dict) else random.choice(NUMBERS)


def shifted(number: Any, random: Random) -> Any:
    """Another that most readers will accept in its place."""
    step = min(random.choice((1, -1)) * 10 ** random.randrange(10), 1000 * abs(number) + 1)
    return random.choice((max(number + step, 0), max(number + step, 0), 0, 1))


def _places(container: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Place]]:
    is_row = isinstance(container, list) and len(container) <= _LONGEST_ROW and not all(map(_holds_more, container))
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        inner = (*path, key if is_row or isinstance(container, dict) else None)
        yield inner, (container, key)
        if _holds_more(value) and len(path) < 12:
            yield from _places(value, inner)


def _holds_more(value: Any) -> bool:
    return isinstance(value, list | dict)


def _value_at(place: Place) -> Any:
    return place[0][place[1]]


def _has(container: Any, key: Any) -> bool:
    """A pickle can hold one container in several places, so an earlier change may have taken the key."""
    return key in container if isinstance(container, dict) else key < len(container)


def _remove(container: Any, key: Any, random: Random, peer: Any) -> None:
    if _has(container, key):
        del container[key]


def _retype(container: Any, key: Any, random: Random, peer: Any) -> None:
    if _has(container, key):
        container[key] = copy.deepcopy(random.choice(random.choice((NUMBERS, TEXTS, _OTHERS, _OTHERS))))


def _nudge(container: Any, key: Any, random: Random, peer: Any) -> None:
    if _has(container, key):
        container[key] = nearby(container[key], random)


def _shift(container: Any, key: Any, random: Random, peer: Any) -> None:
    if _has(container, key) and type(container[key]) in (int, float):
        container[key] = shifted(container[key], random)


def _copy_peer(container: Any, key: Any, random: Random, peer: Any) -> None:
    if _has(container, key):
        container[key] = copy.deepcopy(peer)


_CHANGES = (_remove, _retype, _retype, _nudge, _nudge, _nudge, _nudge, _copy_peer)
_GENTLE_CHANGES = (_shift, _shift, _copy_peer)
