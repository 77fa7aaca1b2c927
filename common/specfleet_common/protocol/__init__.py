"""What crosses Redis: users' requests and events, and the members' messages and records."""
