"""Which images belong together, and so must never be divided between training and scoring."""
