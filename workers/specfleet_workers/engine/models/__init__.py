"""The models: what a pass computes, apart from its attention. Each is a `batch.Model`."""
