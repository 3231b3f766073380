"""What the backend did, and what it saves."""
