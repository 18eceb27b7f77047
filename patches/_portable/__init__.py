"""flash_attn, xformers and apex in plain PyTorch. Pickles name these modules and classes, so they keep their names."""
