"""Made-up prose, from a seeded generator."""

_WORDS = "the keeper counted ships while rain fell on a northern harbour and gulls slept near its old stone wall"


def sentence(chance):
    return " ".join(chance.choices(_WORDS.split(), k=chance.randint(3, 8))).capitalize() + "."


def paragraph(chance, most_sentences=2):
    return " ".join(sentence(chance) for _ in range(chance.randint(1, most_sentences)))
