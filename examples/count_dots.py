"""Teach a vision model to count dots, on pictures that this script draws.

python examples/count_dots.py
"""

import argparse
import random
import re

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many dots are there?"
WORDS = {"one": "1", "two": "2", "three": "3", "four": "4"}
COLOURS = ["red", "blue", "green", "black", "orange", "purple"]


def rows(count, seed):
    """Each picture has one to four dots, in cells of a grid so that none overlap."""
    rng = random.Random(seed)
    for number in range(count):
        image, dots = Image.new("RGB", (256, 256), "white"), 1 + number % 4
        for cell in rng.sample(range(16), dots):
            centre = [64 * place + rng.randint(26, 38) for place in divmod(cell, 4)]
            ImageDraw.Draw(image).circle(centre, rng.randint(14, 22), rng.choice(COLOURS))
        yield {"prompt": [{"role": "user", "content": QUESTION}], "image": image, "dots": dots}


def correct(completions, dots, **_):
    """Whether a response names the right number, in digits or in words, and no other."""
    found = (re.findall(r"\w+", chat[0]["content"].lower()) for chat in completions)
    numbers = ({WORDS.get(w, w) for w in words if w in WORDS or w.isdigit()} for words in found)
    return [float(said == {str(right)}) for said, right in zip(numbers, dots, strict=True)]


if __name__ == "__main__":
    import ppotune

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--iterations", type=int, default=12)
    parser.add_argument("--held-out", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="count-dots")
    arguments = parser.parse_args()

    result = ppotune.train(
        arguments.model,
        list(rows(200, f"training {arguments.seed}")),
        correct,
        eval_prompts=list(rows(arguments.held_out, f"held out {arguments.seed}")),
        eval_samples_per_prompt=4,
        eval_every=arguments.iterations,
        iterations=arguments.iterations,
        # One tile for a picture, in place of seventeen.
        processor_kwargs={"do_image_splitting": False},
        max_new_tokens=8,
        lora=True,
        seed=arguments.seed,
        output_dir=arguments.output_dir,
    )
    before, after = (result.evaluations[place]["reward"] for place in (0, -1))
    print(f"Share right on unseen pictures: {before:.2f} before, and {after:.2f} after.")
