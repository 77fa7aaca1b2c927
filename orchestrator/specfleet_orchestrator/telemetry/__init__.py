"""The orchestrator's metrics, spans and live view."""
