"""Chooses a precision for each operator, to meet a goal for size, accuracy or RAM."""
