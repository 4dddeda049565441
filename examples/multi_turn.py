"""Teach a chat model to ask for a fact that only the second turn reveals.

    python examples/multi_turn.py

The prompt names a person and not their pet. If the model's first turn names that person, the user
says what the pet is. The episode succeeds if the second turn then names that pet and no other.
"""

import argparse
import re
from itertools import product

import ppotune

HELD_OUT = ["Anna", "Ben", "Carl", "Dan", "Emma"]
PEOPLE = ["Frank", "Grace", "Henry", "Jack", "Kate", "Leo", "Mary", "Nora", "Paul", "Rose", "Sam"]
PETS = ["cat", "dog", "fish", "bird", "horse", "rabbit"]
PETS += ["mouse", "snake", "frog", "duck", "goat", "pig"]


class Pet:
    def reset(self, person, pet):
        self.person, self.pet, self.has_asked = person, pet, False

    def step(self, response):
        if self.has_asked:
            named = set(re.findall(r"\w+", response.lower())) & set(PETS)
            return None, float(named == {self.pet}), True
        self.has_asked = self.person in response
        return f"A {self.pet}. Repeat that.", 0.0, not self.has_asked


def rows(people):
    system = {"role": "system", "content": "Be brief."}
    return [
        {
            "prompt": [system, {"role": "user", "content": f"Ask me about {person}'s pet."}],
            "person": person,
            "pet": pet,
        }
        for person, pet in product(people, PETS)
    ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--iterations", type=int, default=12)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output-dir", default="multi-turn")
arguments = parser.parse_args()

result = ppotune.train(
    arguments.model,
    rows(PEOPLE),
    env=Pet,
    eval_prompts=rows(HELD_OUT),
    output_dir=arguments.output_dir,
    max_new_tokens=4,
    max_turns=2,
    num_layers_unfrozen=4,
    batch_size=24,
    iterations=arguments.iterations,
    eval_every=arguments.iterations,
    seed=arguments.seed,
)
before, after = (evaluation["reward"] for evaluation in result.evaluations)
print(f"Success on held-out people: {before:.2f} before, {after:.2f} after")
