"""One file for each idea, and the published methods as presets of them. `core` has what they all build on."""
