"""The search: its driver, the Optuna study, and the folder of records. Subpackages hold its file, Ray and MLflow."""
