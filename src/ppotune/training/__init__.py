"""The engine: its stages and updates, with their metrics and checkpoints."""
