"""Layer norm, alone and with the token shift."""
