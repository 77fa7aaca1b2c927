"""The draft and target workers."""
