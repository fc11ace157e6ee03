"""The search: its file and space, the Optuna study, Ray Tune, the folder of records, and MLflow."""
