"""Loading and saving models with transformers. Importing this package imports transformers."""

# This import triggers the hook that registers `.quantizer`. It must come first: triggered from inside `.quantizer`, the
# hook would find that module half imported.
import transformers.quantizers.auto  # noqa: F401
