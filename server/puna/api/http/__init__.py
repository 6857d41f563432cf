"""HTTP itself: the protocol, guards, request bodies, responses and streams."""
