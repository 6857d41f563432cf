"""HTTP: routes, wire formats, streaming and guards."""
