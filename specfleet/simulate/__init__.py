"""`specfleet simulate`: the product's verification, on synthetic distributions."""
