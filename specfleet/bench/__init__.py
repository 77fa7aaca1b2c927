"""`specfleet bench`: measures a fleet beside its peers, in one run."""
