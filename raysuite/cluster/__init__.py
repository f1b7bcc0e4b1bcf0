"""Ray integration: connections, resource planning, worker launch and failure recovery."""
