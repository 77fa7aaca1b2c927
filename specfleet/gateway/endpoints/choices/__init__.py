"""OpenAI's chat and text completions, whose answers are lists of choices."""
