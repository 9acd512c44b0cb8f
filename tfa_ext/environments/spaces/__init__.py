"""From Gymnasium's spaces to the arrays that an agent sees."""
