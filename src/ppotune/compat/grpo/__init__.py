"""TRL's `GRPOTrainer` and `RLOOTrainer`, running on ppotune's training loop."""
