"""The WKV recurrence with gradients."""
