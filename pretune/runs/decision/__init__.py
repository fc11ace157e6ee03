"""What a search's records add up to: which configuration is best, by how much, and how surely."""
