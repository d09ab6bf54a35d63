"""What a reader sees: tables, figures, the page, the terminal and MLflow."""
