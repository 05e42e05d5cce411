"""The inputs for rerankers and classifiers."""

QUERY = "How do bees make honey?"
DOCUMENTS = [
    "The night train to Vienna leaves at nine.",
    "Bees gather nectar, add enzymes to it, and fan it until it thickens into honey.",
    "Honey keeps for years in a closed jar.",
    "",
]
_LONG = " ".join(f"Hive {number} gave honey in June." for number in range(120))
# Past 512 tokens: the document, the query, and both with either as the longer.
LONG_PAIRS = [(QUERY, _LONG), (_LONG, DOCUMENTS[1]), (_LONG[:2000], _LONG[300:2000]), (_LONG[:1700], _LONG[300:])]
REVIEWS = ["A warm and very funny film.", "Two hours that I want back.", "It is a film.", "Dull. " * 400]
