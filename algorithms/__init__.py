"""The built-in algorithms, which the framework finds through entry points."""
