"""What the plugin tells the user: notices, repair counts, token savings and the report."""
