"""The search file: from the text that was typed to a validated definition."""
