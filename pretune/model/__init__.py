"""Parts composed into a model, its one forward pass, and the prompt file. Nothing here names a part."""
