"""The questions behind the stored reference values."""

# Longer than a cache block, so that the texts which begin with it share a full block and a part of one.
STORY = (
    "The lighthouse keeper kept a diary for thirty years. Each evening he wrote down the wind, the height of the "
    "waves and the names of the ships that had passed, and each morning he read the page again."
)

TEXTS = [
    f"{STORY} One day a page was missing.",
    f"{STORY} One night the lamp went out.",
    STORY[:52],
    "Grüße aus 東京, and a crab 🦀!",
    "def add(a, b):\n    return a + b\n",
]

PAIRS = [
    (STORY, " He never threw one away."),
    (STORY, " He was a careful man."),
    ("One, two, three, four,", " five"),
    ("The space after this word ", "belongs to the next."),
    ("", "A text with no context."),
    ("Question: what is wet?\nAnswer:", " water"),
]

PROMPTS = [f"{STORY} In the", f"{STORY} His", "The capital of France is", "1, 2, 3, 4,", "Thank you. The end."]
NEW_TOKENS = 10

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "Is snow cold?"}],
]

# Each is tried on PENALISED_PROMPT, with greedy decoding.
PENALISED_PROMPT = "red red red red red"
PENALTIES = [
    {"presence_penalty": 2},
    {"frequency_penalty": 1.5},
    {"presence_penalty": -1, "frequency_penalty": 2},
    {"repetition_penalty": 1.8},
    {"logit_bias": {"2266": -100, "2382": -100, "1000": 7.5}},
]

SAMPLED_PROMPT = "My favourite animal is the"
FILTERS = [
    {"temperature": 1, "top_k": 4},
    {"temperature": 0.7, "top_p": 0.2},
    {"temperature": 1.3, "min_p": 0.5},
    {"temperature": 1.5, "top_k": 8, "top_p": 0.5},
]

# More than GPT-2's 1,024 positions, so it is scored in two windows.
LONG_TEXT = " ".join(f"On day {day} the keeper counted {day * 7 % 13} ships." for day in range(125))

TO_EMBED = [STORY, "A short note.", "  Grüße aus 東京  ", "Привет, мир", LONG_TEXT]
