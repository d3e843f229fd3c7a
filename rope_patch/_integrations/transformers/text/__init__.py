"""The text model: its entry reads the batch, and its masks, attention and linear attention follow that record."""
