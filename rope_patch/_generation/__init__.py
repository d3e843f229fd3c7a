"""Everything that the plugin does inside `generate`."""
