"""The executor that interprets an elimination tree in C++, as one XLA FFI call."""
