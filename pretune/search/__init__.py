"""A search: preparing its inputs, proposing and pruning its trials, and driving them to a result."""
