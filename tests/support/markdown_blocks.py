import re


def run_python_blocks(markdown, replacements=None):
    """Run a page's Python blocks in order, in one namespace, and give their number."""
    blocks, namespace = re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE), {}
    for block in blocks:
        for name, stand_in in (replacements or {}).items():
            block = block.replace(name, stand_in)
        exec(compile(block, "<a code block>", "exec"), namespace)
    return len(blocks)
