"""Forward passes: from tokens to log-probs, entropies and hidden states."""
