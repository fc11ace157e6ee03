"""A stored search, for a program of the user's: as data frames, and as an Optuna study."""
