"""Reading gin files and remembering where each binding came from."""
