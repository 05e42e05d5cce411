"""The ways in which a stored file is damaged. None stands for a file that is gone."""

from contextlib import contextmanager

BREAKAGES = {
    "deleted": lambda content: None,
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "a byte short": lambda content: content[:-1],
}


def flipped(content, place):
    changed = bytearray(content)
    changed[place] ^= 1 << place % 8
    return bytes(changed)


def flipped_bits(content, count):
    """At about `count` even steps, and in each of the last 12 bytes, where Parquet has its footer's length."""
    places = {*range(0, len(content), max(len(content) // count, 1) | 1), *range(len(content))[-12:]}
    return (flipped(content, place) for place in sorted(places))


def every_damage(content, flips):
    yield from (breakage(content) for breakage in BREAKAGES.values())
    yield from flipped_bits(content, flips)


def damage(path, content):
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)


@contextmanager
def damaged(path, content):
    whole = path.read_bytes()
    damage(path, content)
    yield
    path.write_bytes(whole)
