"""From files, lists and data sets to prompts."""
