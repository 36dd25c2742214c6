# The tools come from .venv, so that a commit and `make lint` use the same versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: layers
        name: layers
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
