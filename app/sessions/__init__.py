"""Conversations that continue from their recurrent state."""
