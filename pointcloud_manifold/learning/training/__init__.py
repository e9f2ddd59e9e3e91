"""The trainer that the estimators share: its settings, its loop, its ranks and its checkpoints."""
