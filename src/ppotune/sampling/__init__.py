"""Draws responses: our own scheduler and decode loop, and transformers for what those lack."""
