"""How agents act."""
