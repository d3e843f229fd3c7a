"""What a batch is: ids, mask, positions, grids and cache length in; one frozen `Batch` out. Knows no library."""
