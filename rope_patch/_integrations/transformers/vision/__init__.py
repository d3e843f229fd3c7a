"""Vision models: positions from each batch's own tokens, checked inputs, and no state between requests."""
