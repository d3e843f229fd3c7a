"""Pure functions: token ids, grids and masks in; positions and boundaries out."""
