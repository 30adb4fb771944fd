"""The built-in prompts, each with the most tokens that its answer may have."""

SLOTS = 5

_REPORT = """\
Summarise this report in two sentences.

The north chairlift opened at half past eight, twenty minutes late, because ice had formed on the \
haul rope overnight and had to be knocked off at each of the eleven towers. By nine the queue \
reached the ticket office. The crew first tried to load in groups, holding the gate until six \
people who wanted to ride together had gathered, but many chairs left half empty and the queue \
kept growing. At ten the supervisor opened a lane for single riders, so that every spare seat was \
filled by whoever was next. Within half an hour the wait fell from twenty-five minutes to seven, \
although the rope was moving no faster than before.

Around noon a school party of ninety arrived with a great deal of equipment. Loading them all at \
once would have closed the lift to everyone else for a quarter of an hour, so the crew gave them \
every third chair. The party took somewhat longer to reach the top, and nobody else noticed a \
delay. In the afternoon the wind rose to forty kilometres an hour and the lift was slowed twice. \
One ski was dropped near tower four and returned to its owner. The lift closed at four, having \
carried 9,400 riders, the most of any day this season. The supervisor recommends keeping the lane \
for single riders open every day, and ordering a second de-icing pole before next winter."""

PROMPTS = [
    ("What is the capital of France?", 16),
    ("Write a short poem about snow.", 64),
    ("Name three primary colours.", 24),
    ("Explain what a queue is to a child.", 96),
    ("Say good morning in Spanish.", 16),
    ("Write a Python function that reverses a string.", 80),
    (_REPORT, 72),
    ("Which planet is closest to the Sun?", 20),
    ("Give two tips for a first day of skiing.", 88),
    ("What do bees make?", 24),
    ("Why is the sky blue?", 56),
    ("Suggest a name for a mountain cafe.", 24),
]
