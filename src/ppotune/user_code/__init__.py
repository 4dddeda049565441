"""Loads and calls the functions that users give: rewards, tools, losses and callbacks."""
