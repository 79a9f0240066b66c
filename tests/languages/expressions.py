"""Random regular expressions."""

import random


def random_expression(seed):
    rng = random.Random(seed)
    letters = rng.choice(["ab", "ab", "abc"])

    def part(depth):
        roll = rng.random()
        if not depth or roll < 0.15:
            return "".join(rng.choices(letters, k=rng.randint(1, 3)))
        if roll < 0.25:
            return f"[{''.join(rng.sample(letters, 2))}]{rng.choice(['', '*', '+'])}"
        if roll < 0.5:
            return part(depth - 1) + part(depth - 1)
        if roll < 0.68:
            return f"({part(depth - 1)}|{part(depth - 1)})"
        return f"({part(depth - 1)}){rng.choice(['*', '*', '+', '?', '{2}', '{1,2}'])}"

    return part(3), " ".join(letters)
