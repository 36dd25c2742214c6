"""From rules and statistics to a plan: what each operator wants of each operand."""
