"""What a run shows: progress, metrics, the report page and video."""
