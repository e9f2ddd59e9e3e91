"""What each estimator trains: its networks, their initial weights, and its loss."""
