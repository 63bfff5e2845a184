"""The public functions and classes. Import them from `greenroom` itself."""
