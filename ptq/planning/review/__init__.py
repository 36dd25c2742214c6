"""Takes out of static mode what integers would ruin, or what the target runs slowly."""
