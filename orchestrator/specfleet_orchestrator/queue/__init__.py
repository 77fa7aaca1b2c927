"""A request's durable state in Redis: taking its entry, holding its lease, writing its events."""
