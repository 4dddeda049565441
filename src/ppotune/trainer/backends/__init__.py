"""How gradients and weights get between processes: not at all, by DDP, or by DeepSpeed."""
