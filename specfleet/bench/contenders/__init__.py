"""What a run times: the fleet in its modes, transformers, and peers that serve OpenAI's API."""
