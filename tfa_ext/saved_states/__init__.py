"""A search over saved states, and episodes that start along its route."""
