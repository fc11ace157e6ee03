"""The parts of a prompt, the published methods as presets of them, and the saved prompt."""
