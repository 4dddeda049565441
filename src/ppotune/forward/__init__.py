"""From tokens to log-probs, entropies and values, with as little work as possible."""
