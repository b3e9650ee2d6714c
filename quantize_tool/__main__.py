"""`python -m quantize_tool`, the form that torchrun starts."""

from quantize_tool.cli import main

main()
