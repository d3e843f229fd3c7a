"""The path of one batch through a model. docs/architecture.md walks along it."""
