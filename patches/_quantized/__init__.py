"""What patches/quantized.py loads when a program meets a quantized layer."""
