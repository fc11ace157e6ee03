"""One file for each idea, and the published methods as presets of them. `core` has what they all build on.

Each part's module docstring is its entry in docs/reference/parts.md, and is written in Markdown for a user.
"""
