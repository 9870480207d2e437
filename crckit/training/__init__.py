"""The one training loop, and the base class of the heads that use it."""
