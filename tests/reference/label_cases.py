"""Questions about one text, each with the user's message and the start of the reply that the manual gives for it."""

TEXT = "The striker scored twice, and her club won the cup."
CASES = [
    {
        "question": {"name": "a", "instructions": "What is the topic?", "choices": ["sports", "world news", "café"]},
        "message": f'"{TEXT}"\n\nWhat is the topic?',
        "reply": "The topic is",
        "labels": ["sports", "world news", "café"],
    },
    {
        "question": {"name": "b", "instructions": "The club lost."},
        "message": f'"{TEXT}"\n\nIs this true? The club lost.',
        "reply": "In one word:",
        "labels": ["yes", "no"],
    },
    {
        "question": {"name": "c", "instructions": "How happy is it?", "levels": [1, 2, 3]},
        "message": f'"{TEXT}"\n\nThe scale is: 1, 2, 3.\n\nHow happy is it?',
        "reply": "Answer:",
        "labels": ["1", "2", "3"],
    },
    {
        "question": {"name": "d", "instructions": "Who is the reader?", "choices": {"fan": "likes games", "cook": ""}},
        "message": f'"{TEXT}"\n\nfan: likes games\ncook\n\nWho is the reader?',
        "reply": "The reader is",
        "labels": ["fan", "cook"],
    },
]
