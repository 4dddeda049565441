"""Tune a model to continue reviews in a positive way, with a loop of your own.

    python examples/scripts/ppo.py --query_dataset reviews.txt --batch_size 32 \\
        --log_with wandb --use_score_scaling --use_score_norm --score_clip 0.5

--query_dataset is a Hub data set, or a text, CSV or JSON Lines file. Every field of PPOConfig is
a flag.
"""

from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, HfArgumentParser, pipeline

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from ppotune.core import LengthSampler


@dataclass(kw_only=True)
class Settings(PPOConfig):
    model_name: str = "openai-community/gpt2"
    query_dataset: str = "stanfordnlp/imdb"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reward_label: str = "POSITIVE"
    text_column: str = "text"
    num_shared_layers: int | None = None
    output_dir: str = "positive-reviews"


def load_reviews(source):
    if not Path(source).is_file():
        return load_dataset(source, split="train")
    kind = {".csv": "csv", ".json": "json", ".jsonl": "json"}.get(Path(source).suffix, "text")
    return load_dataset(kind, data_files=source, split="train")


(config,) = HfArgumentParser(Settings).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(config.model_name)
query_length, response_length = LengthSampler(2, 8), LengthSampler(4, 16)


def opening_words(row):
    ids = tokenizer(row[config.text_column], truncation=True, max_length=query_length()).input_ids
    return {"input_ids": ids, "query": tokenizer.decode(ids)}


reviews = load_reviews(config.query_dataset).filter(lambda row: row[config.text_column].strip())
trainer = PPOTrainer(
    config,
    AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name),
    tokenizer=tokenizer,
    dataset=reviews.map(opening_words),
    num_shared_layers=config.num_shared_layers,
)
sentiment = pipeline("text-classification", config.reward_model, device=trainer.current_device)

batches = chain.from_iterable(repeat(trainer.dataloader))
for step, batch in enumerate(islice(batches, config.total_ppo_epochs), 1):
    queries = batch["input_ids"]
    responses = trainer.generate(queries, response_length, return_prompt=False, do_sample=True)
    batch["response"] = tokenizer.batch_decode(responses, skip_special_tokens=True)

    texts = [query + reply for query, reply in zip(batch["query"], batch["response"], strict=True)]
    rewards = [
        next(label["score"] for label in labels if label["label"] == config.reward_label)
        for labels in sentiment(texts, top_k=None, function_to_apply="none")
    ]

    stats = trainer.step(queries, responses, rewards)
    trainer.log_stats(stats, batch, rewards)
    print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}, KL {stats['objective/kl']:.2f}")

trainer.save_pretrained(config.output_dir)
