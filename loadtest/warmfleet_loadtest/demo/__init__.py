"""`warmfleet demo`: the same chats through round robin and through warmfleet."""
