"""Runs scripts that were written for TRL 0.11 or for trlX."""

__all__ = ["install"]


def install() -> None:
    """Make `import trl` and `import trlx` give ppotune, and mend what other libraries broke.

    It lasts for this process and changes nothing on disk. Call it before those imports.
    """
    from ppotune.compat import datasets2, imports, transformers4

    imports.redirect()
    transformers4.mend()
    imports.when_imported("datasets", datasets2.mend)
