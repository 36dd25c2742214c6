"""The results of all commands as records, and their text, JSON and HTML."""
