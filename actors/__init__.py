"""What long-lived processes run: the engines, grading, and the one MLflow writer."""
