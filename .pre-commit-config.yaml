# The hooks are the linters that pyproject.toml pins, run from the Makefile's environment.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: \.(py|pyi|ipynb|toml)$
        pass_filenames: false
