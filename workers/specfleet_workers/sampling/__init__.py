"""From logits to tokens: processing, shared noise and the verification rules."""
