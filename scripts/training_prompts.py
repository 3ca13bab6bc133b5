"""Prints varied chat prompts for `minedraft train-head`, as JSON Lines. The templates and topics are model-written."""

import argparse
import json
import random

_WORDS = {
    "topic": """volcanoes; the Roman Empire; inflation; photosynthesis; jazz; machine learning; the water cycle; chess;
        vaccines; solar panels; the French Revolution; black holes; coral reefs; supply chains; meditation; democracy;
        earthquakes; the printing press; nutrition; electric cars; ancient Egypt; the stock market; genetics; poetry;
        climate change; social media; bridges; the immune system; cryptography; gardening; remote work; the Moon; sleep;
        public transport; the Cold War; bees; architecture; probability; film editing; taxes; friendship; football;
        the internet; ocean currents; language learning; antibiotics; ethics; marketing; photography; recycling""",
    "person": """a teacher; a sailor; my manager; a young inventor; a retired doctor; a chef; a new neighbour; a farmer;
        a detective; an astronaut; a librarian; a customer; my grandmother; a student; a musician; a pilot""",
    "place": """Kenya; Japan; Brazil; Norway; Canada; India; Italy; Peru; Australia; Egypt; Germany; Mexico; China;
        Spain; Iceland; Vietnam; London; New York; Paris; Texas""",
    "job": """reverses a string; finds the largest number in a list; checks whether a number is prime; counts words;
        merges two dictionaries; sorts names by length; reads a CSV file; computes a factorial; removes duplicates;
        finds the mean of some numbers; parses a date; searches a sorted array; flattens a nested list""",
    "language": "Python; Python; Python; JavaScript; Java; C++; Go",
    "tongue": "French; German; Spanish; Italian",
    "goods": "apples; books; tickets; pencils; eggs; shirts; stamps; cookies",
    "style": "briefly; step by step; for a child; with an example; in three points; in a formal tone; in detail",
}
_TEMPLATES = """Explain {topic} {style}.
What should everyone know about {topic}?
Compare {topic} and {topic2}. Answer {style}.
What are the advantages and disadvantages of {topic}?
Write a short story about {person} in {place}.
Write an email to {person} about {topic}.
Write a short poem about {topic}.
You are {person}. Tell me what you think of {topic}.
Plan a {small}-day trip to {place}.
Who are some famous people from {place}, and what did they do?
When did {topic} become important in {place}, and why?
Where in the world does {topic} matter most?
Write a {language} function that {job}.
How would you test a {language} program that {job}?
Sam buys {small} {goods} at ${number} each and pays with ${large}. How much change does Sam get?
A shop has {large} {goods} and sells {number} a day for {small} days. How many are left?
Solve for x: {small}x + {number} = {large}.
Translate into {tongue}: "I met {person} in {place}, and we talked about {topic}."
Summarise this: {person} travelled to {place} to study {topic}, stayed {number} weeks, and wrote a report on {topic2}.
Give me {small} tips about {topic}.
Is it true that {topic} affects {topic2}? Explain your reasoning.
Write a news article about {topic} in {place}.""".splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="the number of prompts")
    rng = random.Random(0)
    words = {name: [word.strip() for word in text.split(";")] for name, text in _WORDS.items()}
    for _ in range(parser.parse_args().count):
        values = {name: rng.choice(options) for name, options in {**words, "topic2": words["topic"]}.items()}
        numbers = {"small": rng.randint(2, 7), "number": rng.randint(8, 40), "large": rng.randint(300, 900)}
        print(json.dumps({"prompt": rng.choice(_TEMPLATES).format(**values, **numbers)}))


if __name__ == "__main__":
    main()
