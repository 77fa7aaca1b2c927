"""What is known of a model without its weights: its card, family and output formats."""
