"""A whole run: prompts, a reward and a loop over `PPOTrainer`."""
