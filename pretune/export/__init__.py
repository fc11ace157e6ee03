"""Taking a search's winner elsewhere."""
