"""Hugging Face models: configs, pretrained weights, tokenizers and the export."""
