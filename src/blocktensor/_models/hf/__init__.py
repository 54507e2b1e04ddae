"""Loading and saving models with transformers. Importing this package imports transformers."""

# Importing this runs the hook that registers `.quantizer`, which could not happen while that module is half imported.
import transformers.quantizers.auto  # noqa: F401
