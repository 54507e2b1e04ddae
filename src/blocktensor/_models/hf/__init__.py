"""Loading and saving models with transformers. Importing this package imports transformers."""
