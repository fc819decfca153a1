"""Terms and a batch to numeric columns and factor codes. Knows nothing of where batches come from."""
