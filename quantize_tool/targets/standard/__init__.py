"""The `standard` target: default operators alone, in the QDQ form that runtimes fuse to int8."""
