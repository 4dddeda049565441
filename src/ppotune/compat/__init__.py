"""Runs scripts that were written for TRL's PPOTrainer, GRPOTrainer or RLOOTrainer, or for trlX."""

__all__ = ["install"]


def install() -> None:
    """Redirect `import trl` and `import trlx` to ppotune, and restore old APIs of other libraries.

    The patches last for this process and change nothing on disk. Call this before those imports.
    """
    from ppotune.compat import datasets2, imports, transformers4

    imports.redirect()
    transformers4.mend()
    imports.when_imported("datasets", datasets2.mend)
