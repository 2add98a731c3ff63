"""Every shared option, declared once as a field of a group. Flags, variables and `LLM`'s keywords follow from it.

`rwkv7 --help` imports all of this package, so it imports nothing slow.
"""
