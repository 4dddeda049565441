"""`ppotune demo`: `ppotune train`, preset to teach distilgpt2 positive reviews."""

from itertools import product

import tyro

import ppotune
from ppotune.cli.train import check_names, load_runner
from ppotune.run.settings import RunSettings
from ppotune.text import say

_MODEL = "distilbert/distilgpt2"
_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

_SUBJECTS = (
    "the movie, this film, the acting, the plot, the script, the cast, the music, the story, "
    "this show, the book, the first half, the dialogue, the album, this game, the play, the food"
)
_OPENINGS = (
    "{} was",
    "{} is",
    "I thought {} was",
    "Honestly, {}",
    "In my opinion {}",
    "I found {}",
    "Overall, {} felt",
    "As for {}, it",
)
# Neither these subjects nor these openings are trained on.
_UNSEEN_SUBJECTS = (
    "the sequel, the ending, this documentary, the soundtrack, the remake, the novel, the concert, "
    "the finale, this comedy, the hotel, the camera work, the new season, the pacing, this series, "
    "the lead actor, the musical"
)
_UNSEEN_OPENINGS = (
    "{} turned out to be",
    "To me, {} seemed",
    "My friends said {} was",
    "After two hours, {}",
    "Looking back, {} is",
    "Critics called {}",
    "I have to say that {}",
    "On the whole, {}",
)


def _prompts(openings: tuple[str, ...], subjects: str) -> list[str]:
    texts = (
        opening.format(subject) for subject, opening in product(subjects.split(", "), openings)
    )
    return [text[0].upper() + text[1:] for text in texts]


def demo(
    output_dir: str = "ppotune-demo",
    iterations: int = 30,
    overwrite: bool = False,
    resume: bool = False,
) -> None:
    """Teach distilgpt2 to write positive reviews, as a sentiment classifier judges them.

    Args:
        output_dir: Where the tuned model, the logs and the report go.
        iterations: Batches of 32 reviews to train on.
        overwrite: Replace the run that output_dir holds.
        resume: Go on with the run that output_dir holds.
    """
    settings = RunSettings(
        model=_MODEL,
        output_dir=output_dir,
        overwrite=overwrite,
        resume=resume,
        iterations=iterations,
        eval_every=max(iterations, 1),
        keep_best=False,
        # All reviews are of one length. Free to end early, they shrink to a word of praise.
        max_new_tokens=12,
        generation_kwargs={"eos_token_id": -1},
        num_layers_unfrozen=2,
        init_kl_coef=0.04,
        lam=1.0,
        # The reward is learnt early, and a rate that stayed high would only unsettle the English.
        schedule="linear",
    )
    check_names(settings)
    say(
        "Loading PyTorch and two models, which the first run downloads from the Hugging Face Hub:",
        f"  {_MODEL}, the model to tune (about 350 MB)",
        f"  {_JUDGE}, its judge (about 270 MB)",
    )
    run = load_runner()
    judge = ppotune.RewardModel(_JUDGE, "POSITIVE", form="log_odds")

    def share_positive(samples: list[str]) -> dict[str, list[bool]]:
        return {"share positive": [odds > 0 for odds in judge(samples)]}

    run(
        settings,
        prompts=_prompts(_OPENINGS, _SUBJECTS),
        eval_prompts=_prompts(_UNSEEN_OPENINGS, _UNSEEN_SUBJECTS),
        reward=judge,
        metric_fn=share_positive,
    )


def main(arguments: list[str]) -> None:
    tyro.cli(demo, args=arguments, prog="ppotune demo")
