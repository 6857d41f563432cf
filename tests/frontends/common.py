"""What the frontends are given, and what the scripted models answer."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
INSTALLS = ROOT / ".venv/frontends"
KEY = "key-of-the-tests"
BEARER = {"Authorization": f"Bearer {KEY}"}

THINKING = "Let me see."
NIGHTS = {"type": "integer", "minimum": 1, "maximum": 9}
BOOK = {
    "type": "function",
    "function": {
        "name": "book",
        "description": "Books a room.",
        "parameters": {"type": "object", "properties": {"nights": NIGHTS}, "required": ["nights"]},
    },
}
