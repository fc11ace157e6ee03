"""What follows from a search's runs: which it still owes, and what they show. Nothing here trains or writes."""
