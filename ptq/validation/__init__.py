"""`ptq validate` and `ptq run`, which take any model, whoever made it."""
