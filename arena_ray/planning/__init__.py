"""From a sweep file to a plan: its inputs, its trials and points, and the work that they stand for."""
