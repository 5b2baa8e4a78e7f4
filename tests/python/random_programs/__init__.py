"""A tester that writes random programs, checks them on a device, and shrinks those that fail. See docs/testing.md."""
