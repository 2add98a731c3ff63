"""The WKV recurrence: decode, prefill and training."""
