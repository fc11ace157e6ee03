"""MLflow: its store, a search's runs in it, and its web interface."""
