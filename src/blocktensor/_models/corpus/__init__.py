"""Text files as windows of tokens, for calibration and evaluation."""
