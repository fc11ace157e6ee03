"""One trial as a plain object. Nothing here or below needs Ray, Optuna or MLflow."""
