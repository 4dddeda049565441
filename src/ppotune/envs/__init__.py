"""Episodes: single completions, and dialogues with tools and environments."""
