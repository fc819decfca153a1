"""Many fits in one call: by group, over windows, and for several responses."""
