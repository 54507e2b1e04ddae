"""Ops that move data and change no value. Their results stay quantized."""
