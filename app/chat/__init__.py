"""Chat: the template, thinking, tool calls, and the replies that come of them."""
