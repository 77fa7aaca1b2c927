"""The round (draft, graft, verify, commit), and the policy that sizes it."""
