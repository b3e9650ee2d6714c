"""Score a written file, judge it, and set it beside float and int8."""
