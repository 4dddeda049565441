"""Draws responses: our own decode loop, and transformers for what that lacks."""
