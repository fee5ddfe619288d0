"""Files: saved models and YAML. Reading one runs no code from it."""
