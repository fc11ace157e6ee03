"""What pretune says about itself, made from its declarations: `--help`, `check KEY` and docs/reference.md."""
